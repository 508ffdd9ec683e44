"""Running merges, and a reference for them in numpy's fp64 that shares no code with the engine."""

import hashlib
import itertools
import math
from pathlib import Path

import numpy as np
import torch

from avgtasks import storage
from avgtasks.core.overwriting import write_output
from avgtasks.core.whole_models import WholeModels
from avgtasks.engine import loop, outputs
from avgtasks.engine.merge import plan_merge
from avgtasks.engine.states import as_checkpoint
from avgtasks.formats.opening import open_checkpoint
from avgtasks.settings.merge import Merge
from avgtasks.settings.options import Options
from avgtasks.storage.disk import FileSource, LocalFolder

METHODS = ["mean", "task_arithmetic", "ties", "dare_linear", "dare_ties", "slerp", "model_stock"]


def opened(item, name="state"):
    """A checkpoint from a state dict or a path; any other is returned as it is."""
    if isinstance(item, dict):
        return as_checkpoint(item, name)
    if not isinstance(item, str | Path):
        return item
    path = Path(item)
    return open_checkpoint((LocalFolder if path.is_dir() else FileSource)(path, str(path)))


def planned(inputs, base, method="mean", *, weights=None, options=None, plan=None, **parameters):
    whole = WholeModels(storage.open)
    models, base, options, notices = whole.of(
        [opened(item, f"input {number}") for number, item in enumerate(inputs)],
        opened(base, "the base"),
        Options(**{"device": "cpu"} | (options or {})),
    )
    weights, merge = weights or [1.0] * len(inputs), Merge(method, **parameters)
    result = plan_merge(models, weights, options, False, merge, base, **(plan or {}))
    result.notices += notices
    result.scratch = whole  # what PEFT has merged lasts as long as this does
    return result


def merged(inputs, base, method="mean", *, how=None, **keywords):
    return outputs.in_memory(planned(inputs, base, method, **keywords), loop.Pass(**(how or {})))


def written(plan, name):
    kind = outputs.kind_of(Path(name), plan.newest, False)
    write_output(plan, Path(name), kind, loop.Pass(), {}, force=True)
    return name


def family(shapes, dtype=torch.float32, count=3, seed=0):
    """Some fine-tunes that partly agree, and their base."""
    generator = torch.Generator().manual_seed(seed)

    def near(state, distance):
        return {
            k: v + distance * torch.randn(v.shape, generator=generator) for k, v in state.items()
        }

    base = near({key: torch.zeros(shape) for key, shape in shapes.items()}, 1)
    centre = near(base, 0.1)
    states = [*(near(centre, 0.1) for _ in range(count)), base]
    *inputs, base = ({key: value.to(dtype) for key, value in state.items()} for state in states)
    return inputs, base


def for_method(method, inputs):
    return inputs[:1] if method == "slerp" else inputs


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (value.dtype, value.shape), key
        a, b = (t.contiguous().view(-1).view(torch.uint8) for t in (actual[key], value))
        assert torch.equal(a, b), key


def kept_at_random(count, density, seed, position, name):
    """The draws as docs/merging.md defines them."""
    digest = hashlib.sha256(f"{seed} {position} {name}".encode()).digest()
    h = np.arange(count, dtype="u4") * np.uint32(0x9E3779B9) + np.frombuffer(digest, "<u4")[0]
    h = (h ^ h >> 16) * np.uint32(0x7FEB352D)
    h = (h ^ h >> 15) * np.uint32(0x846CA68B)
    return h.view("i4").astype("i8") + 2**31 < int(density * 2**32)


def _cosine(a, b):
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return a @ b / norms if norms else 0.0


def reference(method, inputs, base, name, weights=None, scale=None, density=0.2, seed=0):
    """One tensor's merge, in fp64."""
    b = base[name].double().numpy().ravel()
    x = np.stack([state[name].double().numpy().ravel() for state in inputs])
    w, deltas = np.array(weights or [1.0] * len(x))[:, None], x - b
    scale = (0.5 if method == "slerp" else 1.0) if scale is None else scale
    for position, delta in enumerate(deltas):
        if method == "ties":
            delta[np.argsort(-abs(delta), kind="stable")[max(1, int(density * len(b))) :]] = 0
        elif method.startswith("dare"):
            delta *= kept_at_random(len(b), density, seed, position, name)
    update = (w * deltas).sum(0)
    if method.endswith("ties"):
        agrees = np.sign(w * deltas) == np.where(update >= 0, 1, -1)
        update, divisor = (w * deltas * agrees).sum(0), (w * agrees).sum(0)
        if method == "ties":
            update /= np.where(divisor == 0, 1, divisor)
    if method.startswith("dare"):
        update /= density
    elif method == "mean":
        update /= w.sum()
    elif method == "model_stock":
        c = np.mean([_cosine(*pair) for pair in itertools.combinations(deltas, 2)])
        update = len(x) * c / (1 + (len(x) - 1) * c) * deltas.mean(0) if c > 0 else 0 * b
    result = b + scale * update
    if method == "slerp" and b.any() and x.any() and abs(c := _cosine(b, x[0])) <= 0.9995:
        angle = math.acos(c)
        result = (np.sin((1 - scale) * angle) * b + np.sin(scale * angle) * x[0]) / np.sin(angle)
    return torch.from_numpy(result).view(base[name].shape)


def assert_rounded(actual, expected):
    """Equal to an fp64 result, but for one rounding and the working precision."""
    eps = torch.finfo(actual.dtype).eps
    slack = 1e-5 if actual.dtype.itemsize < 4 else 1e-12
    torch.testing.assert_close(actual.double(), expected, rtol=eps / 2 + slack, atol=slack)
