"""Format tables and numbers as plain text."""

from collections.abc import Sequence


def table(*rows: Sequence[object]) -> str:
    """Return rows of equal length as indented, left-aligned columns. None is shown as a dash."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("  " + "  ".join(padded).rstrip())
    return "\n".join(lines)


def number(value: float) -> str:
    """Return a score as every report shows it, with six significant digits."""
    return f"{value:.6g}"


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return number(value)
    return str(value)
