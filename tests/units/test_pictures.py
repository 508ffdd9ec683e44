import re
import warnings
from pathlib import Path

import pytest

from avgtasks.records import ConsideredRun, Ref, Selection
from avgtasks.reports import drawing, plots
from avgtasks.reports.search_summary import SearchSummary

NAMES = ["a-very-long-name-of-a-run-with-learning-rate-0.001", "_模型 مدل मॉडल 🚀 $x^$", "Модель"]


def findings(names, steps):
    refs = [
        Ref(f"{name}/{step}", name, step, 1 / (step + at + 1), weight=float(step > 0), label=name)
        for at, name in enumerate(names)
        for step in range(steps)
    ]
    selection = Selection(tuple(refs), runs=tuple(ConsideredRun(name, name) for name in names))
    contenders = {"average": 0.1, f"best input ({names[0]})": 0.2}
    return SearchSummary(selection, (), None, names[1], names[1], "min", contenders)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_report_names_its_model_and_verdict_in_letters_that_a_font_has(steps):
    with warnings.catch_warnings(action="error"):  # a missing glyph, or a layout that collapses
        for suffix in ("png", "svg"):
            path = Path(f"report.{suffix}")
            plots.draw(
                findings(NAMES, steps), path, "Модель, version 3", "It lost. " + "Why? " * 200
            )
    texts = re.findall(r"<!-- (.*?) -->", path.read_text())
    assert "Модель, version 3" in texts
    assert any(text.startswith("It lost.") for text in texts)
    assert any(text.endswith("rate-0.001") for text in texts)


def test_long_names_that_differ_at_their_end_still_differ():
    names = {drawing.shortened(f"resnet50-imagenet-finetune-seed-{n}", 22) for n in range(3)}
    assert (len(names), {len(name) for name in names}) == (3, {22})
