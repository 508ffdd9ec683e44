"""The formats of checkpoints: finding their tensors, reading parts of them, and writing them.

Start at `opening.open_checkpoint`. It returns a `Checkpoint` that says where each tensor's bytes
are, and reads none of them. Nothing here imports torch.
"""
