"""Averaging and merging: checking the inputs, planning each weight, and computing the plan.

An average goes through these modules in order:

1. `plan` checks the inputs and makes a job (`jobs`) for each weight. `merge` does the same with a
   base model, and `lora` with adapters.
2. `outputs` creates the file, the folder or the tensors, with a region for each job (`placement`).
3. `loop` cuts the jobs into `chunks`, which a `worker` on each thread computes, with the C `kernel`
   or `with_torch`.
"""
