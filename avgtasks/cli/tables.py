"""Plain text for a terminal."""

from collections.abc import Sequence
from typing import Any

# What a subcommand prints, and what it prints with --json.
Printed = tuple[str, Any]


def cell(value: object) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def table(*rows: Sequence[object]) -> str:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True))
        for row in cells
    )
    return "\n".join(f"  {line.rstrip()}" for line in lines)
