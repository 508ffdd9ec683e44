"""The commands that take checkpoints and need neither MLflow nor Prefect: average and inspect."""

import dataclasses
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from avgtasks.cli import Printed, options_of
from avgtasks.cli.libraries import importing
from avgtasks.errors import listing
from avgtasks.records import Skipped
from avgtasks.utils.tables import table

# How many reasons for leaving files out are printed, and how many files for each.
_MOST_REASONS = 20
_MOST_FILES = 5


def average(arguments: Namespace) -> Printed:
    """Average checkpoints on this machine, or with --dry-run say which would be used."""
    with importing():
        from avgtasks.api.average import average as average_files
        from avgtasks.models.score import legal_key
        from avgtasks.reports.search_summary import candidate_table

    result = average_files(**options_of(arguments, without="json"))
    for notice in result.notices:
        print(f"Note: {notice}", file=sys.stderr)

    lines = []
    if result.candidates:
        metric = legal_key(arguments.metric or "score")
        lines.append(f"Scored {len(result.candidates)} candidates:")
        lines.append(table(*candidate_table(result.candidates, metric)))
    if arguments.dry_run:
        lines.append(f"Would average {len(result.inputs)} checkpoints, oldest first:")
    else:
        lines.append(f"Wrote {result.output} from:")
    rows = [(used.path, used.step, used.weight) for used in result.inputs]
    lines.append(table(("checkpoint", "step", "weight"), *rows))
    if result.merge:
        before_search = arguments.dry_run and arguments.search == "auto"
        lines.append(result.merge.describe(before_search=before_search))
    if arguments.dry_run:
        lines += explain_selection(result.evidence, result.skipped)
    if result.candidates:
        offer = "For a picture, run this again with --plot FILE.png --force; the scores are kept."
        lines.append(f"Drew {arguments.plot}." if arguments.plot else offer)

    document = dataclasses.asdict(result)
    del document["state_dict"]
    return "\n".join(lines), document


def explain_selection(
    evidence: Sequence[str], skipped: Sequence[Skipped], prefix: str = ""
) -> list[str]:
    """Return lines with the evidence for the choice, and the files left out, grouped by reason.

    `prefix` is removed from each file's URI.
    """
    lines = ["Evidence:", *(f"  {line}" for line in evidence)] if evidence else []
    by_reason = defaultdict(list)
    for skip in skipped:
        by_reason[skip.reason].append(skip.uri.removeprefix(prefix))
    if skipped:
        lines.append(f"Left out {len(skipped)}:")
    for reason, uris in list(by_reason.items())[:_MOST_REASONS]:
        lines.append(f"  {reason}: {listing(uris, _MOST_FILES)}")
    hides_reasons = len(by_reason) > _MOST_REASONS
    hides_files = any(len(uris) > _MOST_FILES for uris in by_reason.values())
    if hides_reasons or hides_files:
        lines.append("  --json lists them all.")
    return lines


def inspect(arguments: Namespace) -> Printed:
    """Show what checkpoints hold, and whether they can be averaged."""
    with importing():
        from avgtasks.api.inspect import inspect as inspect_files

    report = inspect_files(arguments.inputs, arguments.section, arguments.step_format)
    checkpoints = report["checkpoints"]
    lines, previous_sections = [], None
    for checkpoint in checkpoints:
        with_or_without = "with" if checkpoint["checksums"] else "without"
        title = f"{checkpoint['path']}: {checkpoint['format']}, {with_or_without} checksums"
        if checkpoint["sections"] == previous_sections:
            lines.append(f"{title}; the same layout")
        else:
            lines.append(title)
            for section in checkpoint["sections"]:
                lines += _describe_section(section)
        previous_sections = checkpoint["sections"]
    if report["problem"]:
        lines += ["", f"These cannot be averaged as they are. {report['problem']}"]
    elif len(checkpoints) > 1:
        columns = "path", "step", "distance", "cosine"
        rows = [[checkpoint[column] for column in columns] for checkpoint in checkpoints]
        lines += ["", "These can be averaged. Against the newest, over the weight matrices:"]
        lines.append(table(("checkpoint", "step", "relative distance", "cosine"), *rows))
    lines += [f"Warning: {notice}" for notice in report["notices"]]
    return "\n".join(lines), report


def _describe_section(section: dict[str, Any]) -> list[str]:
    dtypes = ", ".join(f"{count:,} {dtype}" for dtype, count in section["dtypes"].items())
    size = f"{section['tensors']:,} tensors, {section['parameters']:,} parameters"
    ties = [" = ".join(group) for group in section["ties"]]
    lines = [f"  {section['name']}: {size} ({dtypes})"]
    if ties:
        lines.append(f"    tied: {listing(ties)}")
    return lines
