"""Runs first in each server, worker and command that a test starts."""

import gc

# Looking for garbage as often as Python does would take a fifth of their imports' time.
gc.set_threshold(100_000)
