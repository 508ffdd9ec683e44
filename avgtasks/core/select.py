"""Select: from a source to the checkpoints that the settings mean, with their weights."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from avgtasks.core.workspace import Workspace, first_plan
from avgtasks.discovery.choosing import Choice, SelectionRequest, choose, weighted
from avgtasks.discovery.listers import Lister, Listing, PathLister
from avgtasks.discovery.open_checkpoints import stamp_of
from avgtasks.discovery.runs.lister import RunLister
from avgtasks.discovery.screening import derived_copies, open_base
from avgtasks.discovery.series import AmbiguousError, Listed
from avgtasks.errors import AvgtasksError, ChangedError, InputError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.folders import left_out_paths
from avgtasks.records import ConsideredRun, Ref, Selection, Skipped
from avgtasks.settings.job import Settings
from avgtasks.settings.merge import METHODS
from avgtasks.settings.options import Weighting
from avgtasks.settings.sources import SourceSettings
from avgtasks.storage.failures import MissingError
from avgtasks.utils import limits

T = TypeVar("T")

_REASONS_SHOWN = 10
_FEWER_OR_FOLLOW = (
    "Ask for fewer. If the trainer deletes old saves, `avgtasks follow` keeps copies."
)
# A trainer may delete an old checkpoint at any moment. These are the errors that may follow.
AFTER_A_DELETION = (MissingError, ChangedError, FileNotFoundError)
_MOST_ATTEMPTS = 3


def select(workspace: Workspace, lister: Lister, settings: Settings) -> Selection:
    """Choose the checkpoints from listings and headers, and say why each other file is left out.

    While a trainer has saved too few, the selection has none, and its `waiting` says so.
    """

    def select_and_hold() -> Selection:
        selection = _select(workspace, lister, settings)
        workspace.hold(workspace.all_chosen(selection.checkpoints))
        return selection

    try:
        return again_if_deleted(select_and_hold)
    except AmbiguousError as error:
        raise with_remedies(error, workspace, lister, settings) from None


def again_if_deleted(function: Callable[[], T]) -> T:
    """Call a function that lists and opens files, and again if one goes between the two."""
    for _ in range(_MOST_ATTEMPTS - 1):
        with suppress(*AFTER_A_DELETION):
            return function()
    return function()


def run_on_selection(
    workspace: Workspace, choose: Callable[[], Selection], job: Callable[[Selection], T]
) -> T:
    """Run a job on a selection. If it fails because a checkpoint was deleted, choose again.

    That is for the files that cannot be held open, such as those in a bucket or on NFS.
    """
    deleted: list[str] = []
    for _ in range(_MOST_ATTEMPTS):
        selection = choose()
        if deleted:
            notice = f"Left out, as they were deleted while in use: {listing(deleted, 3)}."
            selection = selection.with_notices(notice)
        try:
            return job(selection)
        except AFTER_A_DELETION:
            gone = [ref.uri for ref in selection.checkpoints if workspace.is_deleted(ref)]
            if not gone:
                raise
            deleted += gone
    raise AvgtasksError(
        f"Checkpoints are deleted before they can be used: {listing(deleted, 3)}. "
        "`avgtasks follow` keeps copies to average."
    )


def with_remedies(
    error: AmbiguousError, workspace: Workspace, lister: Lister, settings: Settings
) -> InputError:
    """Return an ambiguity's error with the remedies that a dry run shows to work."""
    assert isinstance(lister, PathLister | RunLister)
    source = lister.source

    def works(other: SourceSettings) -> bool:
        try:
            selection = _select(workspace, dataclasses.replace(lister, source=other), settings)
            if selection.waiting:
                return True
            first_plan(workspace, selection, settings)
        except InputError:
            return False
        return len(selection.checkpoints) > 1 or 1 in (settings.rules.last, settings.rules.best)

    remedies = ["Name only the files that you mean"]
    if isinstance(lister, RunLister) or lister.of_recipe:
        remedies = ["Choose the files with source.pattern"]
        if not source.has_runs and works(dataclasses.replace(source, resumed=True)):
            remedies.append("set source.resumed if one folder resumes another")
    elif error.only_order and not settings.takes_the_newest and settings.search != "window":
        remedies.append("give a number for each one's weight")
    tried = {text: dataclasses.replace(source, step_format=text) for text in error.formats}
    if formats := " or ".join(f"'{text}'" for text, other in tried.items() if works(other)):
        key = "step_format (--step-format; in a recipe, source.step_format)"
        remedies.append(f"set {key} to {formats}")
    return InputError(f"{error} {', or '.join(remedies)}.")


def _select(workspace: Workspace, lister: Lister, settings: Settings) -> Selection:
    base = open_base(settings.base, workspace.add) if settings.base else None
    request = SelectionRequest(settings, base)
    found = lister.list(workspace, request)
    _check_count_before_opening(found, settings)
    choice = choose(found.series, found.refs, request, found.running)
    skipped, runs = _skipped(found, choice), _considered_runs(found, choice.refs)
    if waiting := _too_few(found, choice, skipped, settings):
        return Selection(skipped=skipped, waiting=waiting, runs=runs)
    limits.check("The selection", "the number of checkpoints", len(choice.refs), limits.INPUTS)

    listed_of = {ref: listed for listed, ref in found.refs.items()}
    members = [listed_of[ref] for ref in choice.refs]
    refs = in_shared_form(workspace, choice.refs, [listed.open() for listed in members], settings)
    copies = left_out_paths(workspace.all_chosen(refs))
    skipped += tuple(Skipped(uri, "it is another copy or format of weights") for uri in copies)
    used = {ref.uri for ref in refs}
    selection = Selection(
        skipped=skipped,
        others=tuple(r for r in found.refs.values() if r.metric is not None and r.uri not in used),
        evidence=tuple(dict.fromkeys((*choice.evidence, *found.evidence))),
        runs=runs,
        base=_stamped(Ref(base.name, label="the base"), base) if base else None,
    )
    selection = _with_weights(selection, refs, members, found, settings)
    return selection.with_notices(*found.notices, *choice.notices, *_notices(found, choice))


def _check_count_before_opening(found: Listing, settings: Settings) -> None:
    """Raise if every listed checkpoint would be taken, and they are too many."""
    rules = settings.rules
    is_narrowed = rules.steps is not None or rules.every or rules.per_run
    if not is_narrowed:
        count = min(rules.best or rules.last or len(found.refs), len(found.refs))
        limits.check("The selection", "the number of checkpoints", count, limits.INPUTS)


def in_shared_form(
    workspace: Workspace, refs: Sequence[Ref], opened: Sequence[Checkpoint], settings: Settings
) -> list[Ref]:
    """Return stamped refs, without the exported copies that only some checkpoints hold."""
    has_section = settings.options.section is not None
    copies = [()] * len(refs) if has_section else derived_copies(opened)
    stamped = []
    for ref, checkpoint, paths in zip(refs, opened, copies, strict=True):
        shared = workspace.open(ref.uri, without=paths) if paths else checkpoint
        stamped.append(_stamped(dataclasses.replace(ref, without=paths), shared))
    return stamped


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
        if settings.has_explicit_weights and chosen_as_typed != list(members):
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
    if found.rotation:
        raise InputError(
            f"{count.capitalize()}. The trainer seems to delete its old saves ({found.rotation}), "
            "and then waiting will not help. Add a follow section, so that `avgtasks follow` keeps "
            "copies; or ask for fewer. If it only began to save late, run again later."
        )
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
    return 1 if settings.has_explicit_weights or settings.options.like else found.fewest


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
    return found.remedy_for_one if count == 1 else _FEWER_OR_FOLLOW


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


def _notices(found: Listing, choice: Choice) -> list[str]:
    """Return the notices for idle runs and for unfinished saves."""
    notices = []
    count = len(found.series)
    if found.runs and (unused := count - len({ref.origin for ref in choice.refs})):
        notices.append(f"{unused} of the {count} runs gave no checkpoint.")
    for uri in (*found.unfinished, *choice.unfinished):
        notices.append(f"Left for the next run, as it is still being written: {uri}.")
    return notices
