"""The arithmetic in torch: for CUDA, for what the C kernel declines, and where that is absent."""
