"""Which files form a checkpoint, their order, and which of them to take."""
