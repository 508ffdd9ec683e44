"""References that share no code with the engine."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def reference_mean(states, weights=None):
    """numpy's weighted mean in fp64; integers from the newest."""

    def mean(key):
        newest = states[-1][key]
        if not newest.is_floating_point():
            return newest
        stack = np.stack([state[key].double().numpy() for state in states])
        return torch.tensor(np.average(stack, 0, weights) if stack.size else stack[0]).to(
            newest.dtype
        )

    return {key: mean(key) for key in states[-1]}


def assert_same(actual, expected):
    """Equal to within the last place of the expected dtype."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        eps = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        torch.testing.assert_close(
            actual[key], value, rtol=eps, atol=eps * 1e-2, msg=lambda m, k=key: f"{k}: {m}"
        )


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def random_states(count=3, dtype=torch.float32, shapes=None):
    generator = torch.Generator().manual_seed(count)
    shapes = shapes or {"layer.weight": (5, 7), "layer.bias": (5,)}
    return [
        {key: torch.randn(shape, generator=generator).to(dtype) for key, shape in shapes.items()}
        for _ in range(count)
    ]


def save_all(payloads, name="epoch_{}.pt", **options):
    paths = [Path(name.format(number)) for number in range(len(payloads))]
    for payload, path in zip(payloads, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(payload, path) if path.suffix == ".safetensors" else torch.save(
            payload, path, **options
        )
    return paths


def load(path):
    return (
        load_file(path)
        if str(path).endswith(".safetensors")
        else torch.load(path, weights_only=False)
    )


def averaged(payloads, name="epoch_{}.pt", output="out.pt", **options):
    import avgtasks

    avgtasks.average(save_all(payloads, name), output, force=True, **options)
    return load(output)


def mean_of(states, weights=None, how=None, **options):
    """The engine's own mean, with `how` as its `Pass`."""
    from avgtasks.engine.outputs import in_memory
    from avgtasks.engine.plan import validate
    from avgtasks.engine.states import as_checkpoint
    from avgtasks.settings.options import Options

    checkpoints = [as_checkpoint(state, f"input {i}") for i, state in enumerate(states)]
    return in_memory(validate(checkpoints, Options(**options), weights), how)


def any_finite(dtype, count, seed):
    """Random bit patterns: every magnitude, subnormals included."""
    generator = torch.Generator().manual_seed(seed)
    raw = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).nan_to_num(0.0)
