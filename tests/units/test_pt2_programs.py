import io
import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from avgtasks.models.pt2_programs import load_exported

CPU, META = torch.device("cpu"), torch.device("meta")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
        self.last.weight = self.first.weight
        self.register_buffer("shift", torch.rand(3), persistent=False)
        self.scale = torch.rand(3)

    def forward(self, x):
        steps = torch.arange(3, device=x.device) + torch.ones(3).to(x.device, torch.float32)
        with torch.no_grad():  # a subgraph
            x = x + torch.ones(3, device=x.device)
        return self.last(self.first(x) * self.scale + self.shift) + steps


def export(path):
    model, batch = Net().eval(), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (torch.rand(4, 3),), dynamic_shapes=[batch])
    torch.export.save(program, path)
    return model


def as_if_from_cuda(source, target, monkeypatch):
    def to_cuda(node):
        return {"type": "cuda", "index": 1} if node.get("type") == "cpu" else node

    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith(".json"):
                content = json.dumps(json.loads(content, object_hook=to_cuda))
            elif name.endswith(".pt"):
                inputs, saved = torch.load(io.BytesIO(content)), io.BytesIO()
                with monkeypatch.context() as patch:
                    patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
                    torch.save(inputs, saved)
                content = saved.getvalue()
            new.writestr(name, content)


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="needs a machine without cuda:1")
def test_a_program_from_cuda_opens_on_the_cpu(monkeypatch):
    model, path = export("cpu.pt2"), Path("cuda.pt2")
    as_if_from_cuda("cpu.pt2", path, monkeypatch)
    before = path.read_bytes()
    assert b'"as_device": {"type": "cuda"' in before
    with pytest.raises((RuntimeError, AssertionError)):
        torch.export.load(path)

    loaded, ((example,), _) = load_exported(path, CPU)
    for x in (example, torch.rand(7, 3)):
        assert torch.equal(loaded.eval()(x), model(x))
    assert loaded.first.weight.data_ptr() == loaded.last.weight.data_ptr()
    assert path.read_bytes() == before


def test_a_program_from_the_cpu_moves_with_its_constants_and_operators():
    export("cpu.pt2")
    loaded, ((example,), _) = load_exported(Path("cpu.pt2"), META)
    assert example.is_meta
    assert loaded(example).is_meta
    assert loaded.first.weight.untyped_storage() is loaded.last.weight.untyped_storage()


def test_an_archive_without_checksums_opens():
    torch.serialization.set_crc32_options(False)
    try:
        model = export("cpu.pt2")
    finally:
        torch.serialization.set_crc32_options(True)
    loaded, ((example,), _) = load_exported(Path("cpu.pt2"), CPU)
    assert torch.equal(loaded(example), model(example))
