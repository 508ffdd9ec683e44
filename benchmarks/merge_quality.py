"""What merging gains for distilgpt2, fine-tuned briefly on three unlike kinds of text.

Searches choose on a validation split, and the losses are of a test split.
"""

import os
import statistics
import sysconfig
import tempfile
from pathlib import Path

import torch
import transformers
import workload

import avgtasks

BASE = "distilbert/distilgpt2"
GERMAN = Path("/usr/share/games/fortunes/de/zitate")
LICENCES = "Apache-2.0", "Artistic", "CC0-1.0", "GFDL-1.3", "GPL-3", "LGPL-2.1", "MPL-2.0"
MODULES = "argparse", "calendar", "difflib", "fractions", "tarfile"
BLOCK, VALIDATION_BLOCKS, TEST_BLOCKS = 64, 16, 48
STEPS, BATCH, RATE, SAVE_EVERY = 80, 4, 1e-4, 16
BUDGET = 25
METHODS = "task_arithmetic", "ties", "dare_linear", "dare_ties", "model_stock"


def read_splits():
    """For each kind of text, its blocks of tokens for validation, testing and training."""
    if not GERMAN.exists():
        raise SystemExit("This needs Debian's package fortunes-de.")
    files = {
        "Python": [Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in MODULES],
        "German": [GERMAN],
        "licences": [Path("/usr/share/common-licenses", name) for name in LICENCES],
    }
    tokenizer, splits = transformers.AutoTokenizer.from_pretrained(BASE), {}
    for kind, paths in files.items():
        # Runs of spaces would be most of the tokens, and are learnt at once.
        text = " ".join(" ".join(path.read_text() for path in paths).split())[:400_000]
        tokens = torch.tensor(tokenizer(text).input_ids)
        blocks = tokens[: len(tokens) // BLOCK * BLOCK].view(-1, BLOCK)
        blocks = blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]
        parts = blocks.tensor_split([VALIDATION_BLOCKS, VALIDATION_BLOCKS + TEST_BLOCKS])
        splits[kind] = dict(zip(("validation", "test", "train"), parts, strict=True))
    return splits


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def fine_tune(blocks, folder):
    """Train at a constant rate, and save a checkpoint now and then. Returns the last one."""
    torch.manual_seed(0)
    model = load(BASE).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for step, batch in enumerate(blocks[: STEPS * BATCH].split(BATCH), 1):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            model.save_pretrained(last := folder / f"checkpoint-{step}")
    return last


@torch.no_grad()
def losses(path, splits, part):
    """The loss for each token, on each kind of text."""
    model = load(path).eval()
    return [
        statistics.mean(model(batch, labels=batch).loss.item() for batch in split[part].split(8))
        for split in splits.values()
    ]


def compare(splits, folder):
    def report(name, path, *remarks):
        found = losses(path, splits, "test")
        cells = [f"{loss:.3f}" for loss in (*found, statistics.mean(found))]
        workload.print_row(name, *cells, ", ".join(remarks))

    def merge(name, inputs, **options):
        result = avgtasks.average(inputs, folder / "merged", force=True, **options)
        remarks = []
        if result.candidates:
            remarks = [result.candidates[0].name, f"{len(result.candidates)} evaluations"]
        report(name, result.output, *remarks)

    def validate(path):
        return statistics.mean(losses(path, splits, "validation"))

    base, auto = f"hf://{BASE}", {"search": "auto", "evaluate": validate, "metric": "loss"}
    tuned = {kind: fine_tune(split["train"], folder / kind) for kind, split in splits.items()}
    workload.print_row("test loss", *splits, "mean", "chosen", header=True)
    report("the base", BASE)
    for kind, path in tuned.items():
        report(f"fine-tuned on {kind}", path)
    inputs = list(tuned.values())
    merge("plain mean", inputs)
    for method in METHODS:
        merge(f"`{method}`", inputs, base=base, method=method)
    merge("the mean at scale 1.4", inputs, base=base, scale=1.4)
    merge("`auto`", inputs, base=base, budget=BUDGET, **auto)

    print()
    workload.print_row("the run on Python", *splits, "mean", "chosen", header=True)
    report("its last checkpoint", tuned["Python"])
    merge("`slerp` of that", tuned["Python"], base=base, method="slerp")
    merge("`auto`", folder / "Python", budget=BUDGET, **auto)
    merge("`auto` with the base", folder / "Python", base=base, budget=BUDGET, **auto)


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{workload.machine()}.\n")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        os.environ["AVGTASKS_CACHE_DIR"] = f"{folder}/cache"
        compare(read_splits(), Path(folder).absolute())


if __name__ == "__main__":
    main()
