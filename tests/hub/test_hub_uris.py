import json
import os
import re
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support.tensors import assert_same

import avgtasks
from avgtasks.storage.scratch import entries_folder

RESNET = "timm/resnet18.a1_in1k"


def test_distilgpt2_is_one_checkpoint_at_one_commit(cli):
    os.environ["HF_HUB_CACHE"] = str(Path("empty").absolute())
    (found,) = json.loads(cli("inspect", "hf://distilbert/distilgpt2", "--json").out)["checkpoints"]
    assert re.fullmatch("hf://distilbert/distilgpt2@[0-9a-f]{40}", found["path"])
    assert found["sections"][0]["parameters"] > 81_000_000
    assert sum(entry.stat().st_blocks * 512 for entry in entries_folder().iterdir()) < 360e6


def test_ranged_reads_give_what_the_hubs_client_downloads():
    expected = load_file(hf_hub_download(RESNET, "model.safetensors"))
    assert_same(avgtasks.load_weights(f"hf://{RESNET}/model.safetensors"), expected)
    os.environ["HF_HUB_CACHE"] = str(Path("empty").absolute())
    assert_same(avgtasks.load_weights(f"hf://{RESNET}@main"), expected)
    avgtasks.average(f"hf://{RESNET}", "out")
    assert_same(load_file("out/model.safetensors"), expected)
