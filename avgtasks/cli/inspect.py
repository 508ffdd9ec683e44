"""`inspect`: what checkpoints hold, and whether they can be averaged."""

from argparse import Namespace
from typing import Any

from avgtasks.api.inspect import inspect
from avgtasks.cli import Printed
from avgtasks.errors import listing
from avgtasks.utils.tables import table


def command(arguments: Namespace) -> Printed:
    report = inspect(arguments.inputs, arguments.section, arguments.step_format)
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
        columns = "path", "step", "distance", "cosine"
        rows = [[checkpoint[column] for column in columns] for checkpoint in checkpoints]
        lines += ["", "These can be averaged. Against the newest, over the weight matrices:"]
        lines.append(table(("checkpoint", "step", "relative distance", "cosine"), *rows))
    lines += [f"Warning: {notice}" for notice in report["notices"]]
    return "\n".join(lines), report


def _section(section: dict[str, Any]) -> list[str]:
    dtypes = ", ".join(f"{count:,} {dtype}" for dtype, count in section["dtypes"].items())
    size = f"{section['tensors']:,} tensors, {section['parameters']:,} parameters"
    ties = [" = ".join(group) for group in section["ties"]]
    lines = [f"  {section['name']}: {size} ({dtypes})"]
    if ties:
        lines.append(f"    tied: {listing(ties)}")
    return lines
