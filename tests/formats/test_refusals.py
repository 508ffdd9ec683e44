import contextlib
import json
import pickle
import random
import shutil
import struct
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import project
from support.tensors import averaged, random_states, save_all

import avgtasks
from avgtasks import InputError
from avgtasks.utils import limits


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGUF\3\0\0\0" + bytes(40), "a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (pickle.dumps({"weights": [1.0] * 9}), "plain pickle"),
        (b"", "only 0 bytes"),
    ],
)
def test_other_files_are_named_for_what_they_are(content, message):
    Path("model.pt").write_bytes(content)
    with pytest.raises(InputError, match=f"model.pt.*{message}"):
        avgtasks.load_weights("model.pt")


def test_torchscript():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(project.build(), project.inputs()).save("model.pt")
    with pytest.raises(InputError, match="TorchScript"):
        avgtasks.load_weights("model.pt")


def test_per_rank_shards():
    with pytest.raises(InputError, match="per-rank shards"):
        averaged(random_states(2), "step_5/model_rank{}.pt")


@pytest.mark.parametrize(
    "state",
    [
        {"l.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "l.weight_scale_inv": torch.ones(1)},
        {"l.weight": torch.ones(4, 4, dtype=torch.int8), "l.weight_scale": torch.ones(4)},
        {"l.weight": torch.ones(8, 1, dtype=torch.uint8), "l.weight.absmax": torch.ones(1)},
        {"l.qweight": torch.ones(4, 4, dtype=torch.int32)},
    ],
)
def test_quantised_weights(state):
    with pytest.raises(InputError, match="quantised"):
        averaged([state, state])


def test_a_shard_index_cannot_point_outside_its_folder():
    save_all(random_states(1), "secret.safetensors")
    Path("model").mkdir()
    for target in ("../secret.safetensors", str(Path("secret.safetensors").absolute())):
        index = {"weight_map": {"layer.weight": target}}
        Path("model/model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(InputError, match="it has no"):
            avgtasks.load_weights("model")


def test_the_limits():
    with Path("header.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", limits.METADATA_BYTES + 1) + b"{")
        file.truncate(limits.METADATA_BYTES + 100)
    with pytest.raises(InputError, match="size of its metadata is over the limit"):
        avgtasks.load_weights("header.safetensors")

    header = json.dumps(dict.fromkeys(range(limits.TENSORS + 1), 0)).encode()
    Path("many.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(InputError, match="number of tensors is over the limit"):
        avgtasks.load_weights("many.safetensors")

    nested = {"weight": torch.ones(1)}
    for _ in range(limits.NESTING + 1):
        nested = {"inner": nested}
    with pytest.raises(InputError, match="depth of nesting is over the limit"):
        averaged([nested])
    with pytest.raises(InputError, match="broadcast tensor is over the limit"):
        averaged([{"w": torch.ones(1).expand(2**20, 2**20)}])
    with pytest.raises(InputError, match="number of checkpoints is over the limit"):
        avgtasks.average(["a.pt"] * (limits.INPUTS + 1), "other.pt")


def make(kind):
    """A sound checkpoint, and the file in it that describes the rest."""
    model = project.build()
    state = {"model": model.state_dict(), "epoch": 3}
    if kind in ("zip", "legacy"):
        torch.save(state, "good", _use_new_zipfile_serialization=kind == "zip")
    elif kind == "safetensors":
        save_all([state["model"]], "x.safetensors")[0].rename("good")
    elif kind == "pt2":
        torch.export.save(torch.export.export(model, (project.inputs(),)), "x.pt2")
        Path("x.pt2").rename("good")
    elif kind == "dcp":
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, checkpoint_id="good")
        return ".metadata"
    else:
        save_all([state["model"]], "good/model-00001-of-00001.safetensors")
        index = {"weight_map": dict.fromkeys(state["model"], "model-00001-of-00001.safetensors")}
        Path("good/model.safetensors.index.json").write_text(json.dumps(index))
        return "model.safetensors.index.json"
    return ""


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at, length = generator.randrange(len(data)), generator.choice([1, 1, 1, 4, 8])
        pieces = generator.randbytes(length), b"\xff" * length, bytes(length), b"9" * length, b""
        data[at : at + length] = generator.choice(pieces)
    return bytes(data)


def mutate_a_record(path, generator):
    """With its CRC put right, so that the mutation reaches the parser."""
    with zipfile.ZipFile("good") as good, zipfile.ZipFile(path, "w") as bad:
        for name in good.namelist():
            describes = name.endswith(("data.pkl", "weights_config.json"))
            bad.writestr(
                name, mutated(good.read(name), generator) if describes else good.read(name)
            )


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "pt2", "dcp", "hub"])
def test_mutated_files_raise_only_our_errors(kind):
    inner, generator, refused = make(kind), random.Random(kind), 0
    if inner:
        shutil.copytree("good", "bad")
    original = Path("good", inner).read_bytes()
    tracemalloc.start()
    for attempt in range(120):
        if kind in ("zip", "pt2") and attempt % 2:
            mutate_a_record("bad", generator)
        else:
            Path("bad", inner).write_bytes(mutated(original, generator))
        refused += 1
        with contextlib.suppress(InputError):
            avgtasks.average(["bad"], "out.pt", force=True)
            refused -= 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 30
    assert peak < 50 * 2**20


def test_an_empty_tensor_whose_strides_would_be_impossible():
    header = b'{"w":{"dtype":"F32","shape":[0,1073741824,268435456],"data_offsets":[0,0]}}'
    Path("empty.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(InputError, match="impossible shape"):
        avgtasks.load_weights("empty.safetensors")
