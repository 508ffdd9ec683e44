import hashlib
import json

import torch
from support.tensors import save_all

from avgtasks.engine import loop, outputs
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.engine.plan import validate
from avgtasks.formats.opening import open_checkpoint
from avgtasks.settings.options import Options
from avgtasks.storage.disk import open_local

STATE = {"w": torch.arange(700 * 901.0).view(700, 901), "b": torch.tensor([1, 2])}


def by_the_book(state):
    rows = []
    for name, tensor in sorted(state.items()):
        blocks = [
            hashlib.sha256(b.numpy().tobytes()).digest() for b in tensor.flatten().split(65536)
        ]
        dtype = str(tensor.dtype).removeprefix("torch.")
        rows.append([name, dtype, list(tensor.shape), hashlib.sha256(b"".join(blocks)).hexdigest()])
    return "sha256:" + hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def test_a_digest_covers_the_weights_and_not_the_file():
    strided = {"module.b": STATE["b"], "module.w": STATE["w"].t().contiguous().t()}
    paths = save_all([STATE, {"model": strided, "epoch": 3}]) + save_all([STATE], "s.safetensors")
    for path in paths:
        assert Digests().of(weights_of(open_checkpoint(open_local(path)), None)) == by_the_book(
            STATE
        )


def test_the_averaging_pass_leaves_nothing_to_read_again():
    (path,) = save_all([STATE])
    plan = validate([open_checkpoint(open_local(path))], Options())
    digests = Digests(tensors_in(plan.named[0]).values())
    outputs.in_memory(plan, loop.Pass(digests=digests))
    path.unlink()
    assert digests.of(plan.named[0]) == by_the_book(STATE)
