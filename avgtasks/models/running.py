"""The conditions under which a recipe's code and its models run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from avgtasks.models.user_code import UserCode, blamed

CPU = torch.device("cpu")


@contextmanager
def running(code: UserCode, device: torch.device, what: str) -> Iterator[None]:
    """Seed the generators, make `.cuda()` mean `device`, and blame a failure on `what`."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with code.active(), blamed(what), on_device, _seeded(device):
        yield


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Give every candidate the same random numbers, and leave the caller's own alone."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            if gpus:
                torch.cuda.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
