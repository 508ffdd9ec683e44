import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.tensors import save_all

from avgtasks.engine.live import from_torch, to_torch
from avgtasks.formats import dtypes
from avgtasks.formats.opening import open_checkpoint
from avgtasks.storage.disk import open_local

TORCH_DTYPES = {name: d for name, d in vars(torch).items() if isinstance(d, torch.dtype)}
READ_EVERYTHING = """
import importlib, json, pathlib, pkgutil, sys
from avgtasks import formats
from avgtasks.formats.opening import open_checkpoint
from avgtasks.storage.disk import open_local

for module in pkgutil.iter_modules(formats.__path__):
    importlib.import_module(f"avgtasks.formats.{module.name}")
found = {}
for path in sys.argv[1:]:
    (weights,) = open_checkpoint(open_local(pathlib.Path(path))).sections.values()
    found[path] = {
        key: [tensor.dtype.name, tensor.shape, "".join(piece.hex() for piece in tensor.pieces())]
        for key, tensor in weights.items()
    }
assert "torch" not in sys.modules
print(json.dumps(found))
"""


def test_every_format_is_read_without_importing_torch():
    model = torch.nn.Linear(3, 2)
    state = model.state_dict()
    save_all([state], "zip.pt")
    save_all([state], "legacy.pt", _use_new_zipfile_serialization=False)
    save_all([model], "module.pt")
    save_all([state], "file.safetensors")
    save_all([state], "hub/model.safetensors")
    Path("hub/config.json").write_text("{}")
    save_all([state], "mlflow/data/model.pth")
    Path("mlflow/MLmodel").touch()
    torch.export.save(torch.export.export(model, (torch.ones(1, 3),)), "program.pt2")
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id="dcp")
    paths = "zip.pt legacy.pt module.pt file.safetensors hub mlflow program.pt2 dcp".split()

    command = [sys.executable, "-c", READ_EVERYTHING, *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = {
        key: ["float32", list(tensor.shape), tensor.numpy().tobytes().hex()]
        for key, tensor in state.items()
    }
    assert json.loads(done.stdout) == dict.fromkeys(paths, expected)


def test_the_table_agrees_with_the_installed_torch():
    for name, theirs in TORCH_DTYPES.items():
        ours = dtypes.named(name)
        assert f"torch.{ours.name}" == str(theirs)
        for field in ("itemsize", "is_floating_point", "is_complex"):
            assert getattr(ours, field) == getattr(theirs, field), name
        assert to_torch(ours) is theirs
        assert from_torch(theirs) is ours


@pytest.mark.parametrize("name", ["uint16", "float8_e4m3fnuz", "complex32", "bits16"])
def test_a_dtype_that_a_torch_file_only_names(name):
    (path,) = save_all([{"w": torch.zeros(8, dtype=torch.uint8).view(TORCH_DTYPES[name])}])
    tensor = open_checkpoint(open_local(path)).sections[()]["w"]
    assert (tensor.dtype.name, tensor.nbytes) == (name, 8)
