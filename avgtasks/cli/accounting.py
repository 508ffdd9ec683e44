"""The account of a choice, as `plan` and `average --dry-run` print it."""

from collections import defaultdict
from collections.abc import Sequence

from avgtasks.errors import listing
from avgtasks.records import Skipped

_REASONS = 20
_NAMES = 5


def accounting(evidence: Sequence[str], skipped: Sequence[Skipped], prefix: str = "") -> list[str]:
    """The evidence for the order, and what is left out by reason, without a shared `prefix`."""
    lines = ["Order:", *(f"  {line}" for line in evidence)] if evidence else []
    by_reason = defaultdict(list)
    for skip in skipped:
        by_reason[skip.reason].append(skip.uri.removeprefix(prefix))
    if skipped:
        lines.append(f"Left out {len(skipped)}:")
    for reason, uris in list(by_reason.items())[:_REASONS]:
        lines.append(f"  {reason}: {listing(uris, _NAMES)}")
    if len(by_reason) > _REASONS or any(len(uris) > _NAMES for uris in by_reason.values()):
        lines.append("  --json lists them all.")
    return lines
