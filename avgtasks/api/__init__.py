"""The functions that need no recipe and no server: `average`, `inspect` and `load_weights`."""
