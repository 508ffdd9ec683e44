"""`average` and `inspect`: the commands that need neither MLflow nor Prefect."""

import dataclasses
import sys
from argparse import Namespace
from typing import Any

from avgtasks.cli import Printed
from avgtasks.errors import listing
from avgtasks.local import average as local
from avgtasks.local import inspect as inspection
from avgtasks.tables import table


def average(arguments: Namespace) -> Printed:
    options = {k: v for k, v in vars(arguments).items() if k not in ("command", "handler", "json")}
    result = local.average(**options)
    for notice in result.notices:
        print(f"Note: {notice}", file=sys.stderr)
    rows = [(own.path, own.step, own.weight) for own in result.inputs]
    text = f"Wrote {result.output} from:\n{table(('checkpoint', 'step', 'weight'), *rows)}"
    return text, dataclasses.asdict(result)


def inspect(arguments: Namespace) -> Printed:
    report = inspection.inspect(arguments.inputs, arguments.section)
    checkpoints, lines = report["checkpoints"], []
    for position, checkpoint in enumerate(checkpoints):
        checked = "with" if checkpoint["checksums"] else "without"
        lines.append(f"{checkpoint['path']}: {checkpoint['format']}, {checked} checksums")
        if position and checkpoint["sections"] == checkpoints[position - 1]["sections"]:
            lines[-1] += "; the same layout"
        else:
            lines += [line for section in checkpoint["sections"] for line in _section(section)]
    if report["problem"]:
        lines += ["", f"These cannot be averaged as they are. {report['problem']}"]
    elif len(checkpoints) > 1:
        rows = [[own[key] for key in ("path", "step", "distance", "cosine")] for own in checkpoints]
        lines += ["", "These can be averaged. Against the newest, over the weight matrices:"]
        lines.append(table(("checkpoint", "step", "relative distance", "cosine"), *rows))
    lines += [f"Warning: {notice}" for notice in report["notices"]]
    return "\n".join(lines), report


def _section(section: dict[str, Any]) -> list[str]:
    dtypes = ", ".join(f"{count:,} {dtype}" for dtype, count in section["dtypes"].items())
    size = f"{section['tensors']:,} tensors, {section['parameters']:,} parameters"
    ties = [" = ".join(group) for group in section["ties"]]
    return [
        f"  {section['name']}: {size} ({dtypes})",
        *([f"    tied: {listing(ties)}"] * bool(ties)),
    ]
