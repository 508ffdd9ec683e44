"""Keeping torch to one thread inside each of ours."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from avgtasks.utils.lazy import torch


class _ThreadCount:
    """Restores torch's count after the last user: setting it also sets it for later threads."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, 1

    @contextmanager
    def one(self) -> Iterator[None]:
        with self._lock:
            count = torch.get_num_threads()  # also settles this thread's count, before it is set
            if not self._users:
                self._before = count
            self._users += 1
            torch.set_num_threads(1)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    torch.set_num_threads(self._before)


one_torch_thread = _ThreadCount().one
