"""On-disk formats: index tensors from metadata, read ranges of them, write them."""
