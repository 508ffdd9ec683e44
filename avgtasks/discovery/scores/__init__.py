"""Matching checkpoints to the scores that a run logged. It all works on plain data.

A training loop numbers its checkpoints and its scores as its author likes, so `epoch_3.pt` may
have its score at step 3, at step 2 or at step 1200.

- `evidence` holds what is known of a run.
- `rules` lists the ways in which the two numberings may be related.
- `matching` chooses one rule, or none.
- `lookup` reads each checkpoint's score by that rule.
- `stale_after_resume` finds the checkpoints that a resumed run has left behind.
"""
