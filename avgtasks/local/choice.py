"""Choosing among checkpoints on this machine, and saying why too few are left."""

from collections import Counter, defaultdict
from dataclasses import replace

from avgtasks.discovery.ambiguity import About
from avgtasks.discovery.choosing import Choice, Request, choose, settle
from avgtasks.discovery.names import MOMENTS, parse
from avgtasks.discovery.selection import PlainRules
from avgtasks.discovery.series import Listed, Series
from avgtasks.errors import InputError, listing
from avgtasks.records import Ref
from avgtasks.utils import limits

_REASONS_SHOWN = 5


def choose_inputs(series: Series, request: Request) -> tuple[list[Listed], Choice]:
    """The checkpoints that a request means, oldest first, and the account of the others."""
    last, steps = request.rules.last, request.rules.steps
    if last is not None and last < 1:
        raise InputError(f"last is {last}; give a number from 1 up.")
    takes_all = last == len(series.listed) and len(series.placed()) == last
    if takes_all and all(doubt.about is not About.SERIES for doubt in series.doubts):
        # Which is the newest then makes no difference, as in the last three of three seeds.
        settle(series, replace(request, rules=PlainRules(steps=steps)))
    else:
        settle(series, request)
    count = min(last or len(series.listed), len(series.listed)) if steps is None else 0
    limits.check("The input", "the number of checkpoints", count, limits.INPUTS)
    refs = _refs(series)
    choice = choose([series], refs, request)
    wanted = set(choice.refs)
    chosen = [listed for listed in series.listed if refs[listed] in wanted]
    limits.check("The input", "the number of checkpoints", len(chosen), limits.INPUTS)

    reasons = "".join(f"\n  {s.uri}: {s.reason}" for s in choice.skipped[:_REASONS_SHOWN])
    if steps is not None and not chosen:
        found = listing(listed.step for listed in series.listed if listed.step is not None)
        raise InputError(f"No input has a step in {steps}. The steps in their names: {found}.")
    if not chosen:
        raise InputError(f"No input holds model weights. Check the paths.{reasons}")
    if last and len(chosen) < last:
        raise InputError(
            f"The last {last} checkpoints were asked for, but there are only {len(chosen)} "
            f"distinct ones: {listing(listed.uri for listed in chosen)}. Ask for fewer.{reasons}"
        )
    choice.notices += _mixed_moments(chosen)
    return chosen, choice


def _mixed_moments(chosen: list[Listed]) -> list[str]:
    """The notice, if needed, that a soup has both the `best` and the `last` of several runs."""
    by_folder = defaultdict(list)
    for listed in chosen:
        folder, _, name = listed.uri.rpartition("/")
        if not listed.named and not parse(name).numbers and MOMENTS & set(parse(name).words):
            by_folder[folder].append(listed.uri)
    twice = [uris for uris in by_folder.values() if len(uris) > 1]
    if len(twice) < 2:
        return []
    return [
        f"Several saves of each run are averaged together, as are {listing(twice[0])}. "
        "For one of each, give a glob."
    ]


def _refs(series: Series) -> dict[Listed, Ref]:
    """A distinct ref for each input, even if a path was given twice."""
    refs, times = {}, Counter[str]()
    for listed in series.listed:
        times[listed.uri] += 1
        again = f" (#{times[listed.uri]})" if times[listed.uri] > 1 else ""
        refs[listed] = Ref(listed.uri, step=listed.step, label=listed.uri + again)
    return refs
