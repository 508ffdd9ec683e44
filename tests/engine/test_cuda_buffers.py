import torch

from avgtasks.engine import with_torch


def test_a_gpu_is_made_current_before_its_buffers_are_allocated(monkeypatch):
    calls, device = [], torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda d: calls.append(("set_device", d)))
    monkeypatch.setattr(with_torch, "CudaBuffers", lambda d, _: calls.append(("allocate", d)))
    with_torch.buffers_on(device, 8)
    assert calls == [("set_device", device), ("allocate", device)]
