"""Select: from a source to the checkpoints that the settings mean, with their weights."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from avgtasks.core.workspace import Workspace
from avgtasks.discovery.choosing import Choice, SelectionRequest, choose, weighted
from avgtasks.discovery.exclusions import open_base
from avgtasks.discovery.listers import Lister, Listing
from avgtasks.discovery.names import BEST_OR_LAST, parse
from avgtasks.discovery.open_checkpoints import stamp_of
from avgtasks.discovery.series import Listed
from avgtasks.discovery.trainings import with_shared_training
from avgtasks.errors import InputError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import ConsideredRun, Ref, Selection, Skipped
from avgtasks.settings.job import Settings
from avgtasks.settings.merge import METHODS
from avgtasks.settings.options import Weighting
from avgtasks.utils import limits

_REASONS_SHOWN = 10


def select(workspace: Workspace, lister: Lister, settings: Settings) -> Selection:
    """Choose the checkpoints from listings and headers, and say why each other file is left out.

    While a trainer has saved too few, the selection has none, and its `waiting` says so.
    """
    base = open_base(settings.base, workspace.add) if settings.base else None
    found = lister.list(workspace, SelectionRequest(settings, base))
    _check_count_before_opening(found, settings)
    choice = choose(found.series, found.refs, found.request, found.running)
    skipped, runs = _skipped(found, choice), _considered_runs(found, choice.refs)
    if waiting := _too_few(found, choice, skipped, settings):
        return Selection(skipped=skipped, waiting=waiting, runs=runs)
    limits.check("The selection", "the number of checkpoints", len(choice.refs), limits.INPUTS)

    listed_of = {ref: listed for listed, ref in found.refs.items()}
    members = [listed_of[ref] for ref in choice.refs]
    refs = [_stamped(found.refs[listed], listed.open()) for listed in members]
    refs = with_shared_training(refs, members, settings)
    used = {ref.uri for ref in refs}
    selection = Selection(
        skipped=skipped,
        others=tuple(r for r in found.refs.values() if r.metric is not None and r.uri not in used),
        evidence=tuple(choice.evidence),
        runs=runs,
        base=_stamped(Ref(base.name, label="the base"), base) if base else None,
    )
    selection = _with_weights(selection, refs, members, found, settings)
    return selection.with_notices(
        *found.notices, *choice.notices, *_notices(found, choice, members)
    )


def _check_count_before_opening(found: Listing, settings: Settings) -> None:
    """Raise if every listed checkpoint would be taken, and they are too many."""
    rules = settings.rules
    is_narrowed = rules.steps is not None or rules.every or rules.per_run
    if not is_narrowed:
        count = min(rules.best or rules.last or len(found.refs), len(found.refs))
        limits.check("The selection", "the number of checkpoints", count, limits.INPUTS)


def _stamped(ref: Ref, checkpoint: Checkpoint) -> Ref:
    """Return a ref with the version of its files, and whether they have checksums."""
    return dataclasses.replace(ref, stamp=stamp_of(checkpoint), verified=checkpoint.verified)


def _with_weights(
    selection: Selection,
    refs: Sequence[Ref],
    members: Sequence[Listed],
    found: Listing,
    settings: Settings,
) -> Selection:
    """Return the selection with these checkpoints, oldest first, and each one's weight.

    A scheme such as `linear` follows the steps. Numbers follow `found.typed`, and there is one for
    each checkpoint that was chosen, or for each that was found.
    """
    chosen, typed = set(members), found.typed
    if not typed:  # runs are taken oldest first, unless their files are named one by one
        are_named = all(listed.named for listed in members)
        typed = sorted(members, key=lambda listed: listed.typed_at if are_named else 0)
    chosen_as_typed = [listed for listed in typed if listed in chosen]

    def oldest_first(weighting: Weighting) -> Weighting:
        if isinstance(weighting, str):
            return weighting
        order = typed if found.has_a_number_for_each(weighting) else chosen_as_typed
        if len(weighting) != len(order):
            return weighting  # with the wrong count, whatever uses them names both counts
        weight_of = dict(zip(order, weighting, strict=True))
        return tuple(weight_of[listed] for listed in members)

    weighting: Weighting
    if settings.rules.rescore:  # the weights are for those that the rescoring keeps
        if settings.has_numbers and chosen_as_typed != list(members):
            raise InputError(
                "With --best or select.rescore, weights go to the checkpoints that are kept, "
                "oldest first, and the inputs are not given in that order. Name them oldest first, "
                "with their weights."
            )
        weighting, merge = "uniform", settings.merge
    else:
        weighting, merge = oldest_first(settings.weighting), settings.merge.reordered(oldest_first)
    if not any(weighting):
        raise InputError("Every chosen checkpoint has weight 0. Give one of them a weight.")
    checkpoints = tuple(weighted(refs, weighting, merge))
    return dataclasses.replace(selection, checkpoints=checkpoints, merge=merge)


def _too_few(
    found: Listing, choice: Choice, skipped: Sequence[Skipped], settings: Settings
) -> str | None:
    """Return why there is nothing to average yet, or None. Raise if waiting cannot help."""
    chosen, needed = choice.refs, _needed(found, settings)
    lacks_scores = settings.rules.metric and all(ref.metric is None for ref in chosen)
    if found.score_errors and (len(chosen) < needed or lacks_scores) and len(found.refs) > 1:
        raise found.score_errors[-1]
    named = {listed.uri for listed in found.refs if listed.named}
    if awaited := [uri for uri in choice.unfinished if uri in named]:
        return f"Nothing yet: {listing(awaited, 3)} is still being written."
    if len(chosen) >= needed:
        return None

    count = f"{needed} checkpoints are needed, and {len(chosen)} can be used"
    if needed == 1:
        count = "no checkpoint can be used"
    if found.running:
        so_far = f" So far, {found.missing[-1]}." if found.missing else ""
        return f"Nothing yet: {count} while training goes on.{so_far}"
    if unfinished := [*found.unfinished, *choice.unfinished]:
        return f"Nothing yet: {count} while {listing(unfinished, 3)} is still being written."
    lines = [f"{count.capitalize()}."]
    lines += [f"{skip.uri}: {skip.reason}" for skip in skipped[:_REASONS_SHOWN]]
    raise InputError("\n  ".join(lines + found.hints) + f"\n{_remedy(found, needed, settings)}")


def _needed(found: Listing, settings: Settings) -> int:
    """Return how many checkpoints the settings take at least."""
    if count := settings.rules.best or settings.rules.last:
        return count
    numbers = [each for each in settings.weightings if isinstance(each, tuple)]
    # Numbers for all that were found leave it to the other rules how many of those are chosen.
    if counts := [len(each) for each in numbers if not found.has_a_number_for_each(each)]:
        return max(counts)
    if settings.base:
        return METHODS[settings.merge.method].fewest_inputs
    return 1 if settings.has_numbers else found.fewest


def _remedy(found: Listing, needed: int, settings: Settings) -> str:
    """Return the last sentence of the error for too few checkpoints."""
    rules, count = settings.rules, len(found.refs)
    if rules.metric and count >= needed:
        return "Ask for fewer, or rank them all with select.rescore: true."
    if rules.steps is not None and count >= needed:
        steps = listing(ref.step for ref in found.refs.values() if ref.step is not None)
        return f"Ask for other steps than {rules.steps}. The checkpoints have these: {steps}."
    if count == 0 or needed == 1:
        return found.remedy_for_none
    return found.remedy_for_one if count == 1 else "Ask for fewer."


def _skipped(found: Listing, choice: Choice) -> tuple[Skipped, ...]:
    """Return each file that is left out, with the first reason, which is the most specific."""
    used = {ref.uri for ref in choice.refs}
    first_reasons: dict[str, Skipped] = {}
    for skip in (*found.skipped, *choice.skipped):
        first_reasons.setdefault(skip.uri, skip)
    return tuple(skip for uri, skip in first_reasons.items() if uri not in used)


def _considered_runs(found: Listing, chosen: Sequence[Ref]) -> tuple[ConsideredRun, ...]:
    """Return the runs that the source led to. With nothing chosen, one that is going is taken."""
    taken = {ref.run_id for ref in chosen} or found.running
    runs = {
        run.run_id: dataclasses.replace(run, ignored=None) if run.run_id in taken else run
        for run in found.runs
    }
    ignored = {run.run_id: run for run in found.ignored_runs if run.run_id not in runs}
    return (*runs.values(), *ignored.values())


def _notices(found: Listing, choice: Choice, members: Sequence[Listed]) -> list[str]:
    """Return the notices for idle runs, unfinished saves, and several saves of each run."""
    notices = []
    count = len(found.series)
    if found.runs and (unused := count - len({ref.origin for ref in choice.refs})):
        notices.append(f"{unused} of the {count} runs gave no checkpoint.")
    for uri in (*found.unfinished, *choice.unfinished):
        notices.append(f"Left for the next run, as it is still being written: {uri}.")

    # A soup should not have both the `best` and the `last` of each run.
    by_folder = defaultdict(list)
    for listed in members:
        folder, _, name = listed.uri.rpartition("/")
        parsed = parse(name)
        is_like_best_or_last = not parsed.numbers and BEST_OR_LAST & set(parsed.words)
        if is_like_best_or_last and not listed.named:
            by_folder[folder].append(listed.uri)
    twice = [uris for uris in by_folder.values() if len(uris) > 1]
    if len(twice) > 1:
        notices.append(
            f"Several saves of each run are averaged together, as are {listing(twice[0])}. "
            "For one of each, give a glob."
        )
    return notices
