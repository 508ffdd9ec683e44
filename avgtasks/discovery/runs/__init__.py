"""The checkpoints of training runs, and their logged scores."""
