"""Listing what a source offers: paths or state dicts. `runs/lister.py` lists a tracker's."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from avgtasks.discovery import kept, paths, resuming, unfinished
from avgtasks.discovery.choosing import SelectionRequest, resolve_ambiguities
from avgtasks.discovery.names import parse
from avgtasks.discovery.one_series import BESIDE, NO_STEP, split_by_training
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.ordering import is_saved_later
from avgtasks.discovery.screening import set_aside_base
from avgtasks.discovery.series import MOST_EXAMPLES, Listed, Series
from avgtasks.discovery.steps import own_names
from avgtasks.engine.digests import tensors_in
from avgtasks.errors import InputError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.records import ConsideredRun, Ref, Skipped
from avgtasks.settings.job import Settings
from avgtasks.settings.sources import SourceSettings
from avgtasks.storage import globs
from avgtasks.utils import limits

HOW_TO_SAVE_MORE = (
    "To keep more checkpoints: ModelCheckpoint(save_top_k=-1) in Lightning; a higher "
    "save_total_limit and a lower save_steps for the Hugging Face Trainer; a new name each time "
    "in a loop of your own. Or have `avgtasks follow` keep copies while it trains."
)


@dataclass(kw_only=True)
class Listing:
    """Every checkpoint that a source offers, in order, ready to be chosen from."""

    # One for each run or folder that is chosen from by itself.
    series: list[Series] = field(default_factory=list)
    refs: dict[Listed, Ref] = field(default_factory=dict)
    # Every checkpoint in the order that numeric weights follow. Empty for runs.
    typed: list[Listed] = field(default_factory=list)
    # Whether the same paths may offer more checkpoints next time, as a recipe's folders do.
    may_grow: bool = False
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # Sentences for the accounting, such as the rule by which scores were found.
    evidence: list[str] = field(default_factory=list)
    # The runs that gave these, each with the reason to give if none of its checkpoints is chosen.
    runs: list[ConsideredRun] = field(default_factory=list)
    ignored_runs: list[ConsideredRun] = field(default_factory=list)

    # The remaining fields serve the message for too few checkpoints.
    # How many are needed, unless the settings ask for more.
    fewest: int = 1
    # The ids of the runs that are still going, and the URIs of the saves that are being written.
    running: set[str] = field(default_factory=set)
    unfinished: list[str] = field(default_factory=list)
    # A sentence for each path that does not exist or matches nothing.
    missing: list[str] = field(default_factory=list)
    # What shows that a running trainer deletes its saves too soon for the settings.
    rotation: str | None = None
    # Why the logged scores of a run cannot be used.
    score_errors: list[InputError] = field(default_factory=list)
    # Lines for the error, and its last sentence where there is no checkpoint, or just one.
    hints: list[str] = field(default_factory=list)
    remedy_for_none: str = "Check the paths."
    remedy_for_one: str = HOW_TO_SAVE_MORE

    def has_a_number_for_each(self, weights: Sequence[float]) -> bool:
        """Whether numeric weights are for all that was found, and not only for what is chosen."""
        count_is_fixed = not self.may_grow or all(listed.named for listed in self.typed)
        return count_is_fixed and len(weights) == len(self.typed)

    @classmethod
    def for_recipe(cls, source: SourceSettings) -> "Listing":
        """Return an empty listing for a recipe, whose source may have more next time."""
        keys = {"pattern": source.pattern, "step_format": source.step_format}
        return cls(
            may_grow=True,
            fewest=2,
            hints=[f"Check source.{key} ({value})." for key, value in keys.items() if value],
        )


class Lister(Protocol):
    """A kind of source: paths, state dicts, training runs or registered versions."""

    def list(self, checkpoints: OpenCheckpoints, request: SelectionRequest) -> Listing:
        """List a source, and raise if it can be read in two ways that the request depends on."""


@dataclass
class PathLister:
    """The checkpoints at some paths, globs and URIs.

    A recipe's paths (`of_recipe`) may be a trainer's, which is still writing to them.
    `paths.add_checkpoints_at` explains `whole_folders`.
    """

    source: SourceSettings
    of_recipe: bool = False
    whole_folders: bool = False
    # Whether a path may lead nowhere, as before a trainer has made it.
    may_be_absent: bool = False
    # After `list`: every checkpoint that was found, chosen or not.
    found: Sequence[Listed] = ()

    def list(self, checkpoints: OpenCheckpoints, request: SelectionRequest) -> Listing:
        source, settings, rules = self.source, request.settings, request.settings.rules
        if rules.metric:
            raise InputError(
                f"select.metric ({rules.metric}) is read from a run, and the source has only "
                "paths. Add source.runs or source.experiment, or replace metric and mode with "
                "select.rescore: true to rank with the evaluator."
            )
        result = Listing.for_recipe(source) if self.of_recipe else Listing()
        each_folder_apart = source.resumed or bool(rules.per_run)
        whole = self.unordered(checkpoints, not (each_folder_apart or settings.needs_steps))
        self.found = list(whole.listed)
        if request.base:
            set_aside_base(whole, request.base)
        result.series = [whole]
        if each_folder_apart and whole.listed:
            first, *others = split_by_training(whole.listed, paths.step_format_of(source))
            result.series = [replace(whole, listed=first), *(Series(listed=o) for o in others)]
        for series in result.series:
            self._put_in_order(series, checkpoints, result, settings)

        segments = [
            resuming.Segment(series.listed[0].training, series.listed)
            for series in result.series
            if series.listed
        ]
        if source.resumed and segments:
            resuming.check_order_of_folders(segments)
            result.series = [resuming.join(result.series, segments)]
        if source.kept:
            kept.add_copies(result.series[0], kept.KeptFolder.of(source), checkpoints)
        for series in result.series:
            folders = Counter(listed.training for listed in series.listed)
            trainings = {
                listed: segments[0].name if source.resumed else listed.training
                for listed in series.listed
                if each_folder_apart or listed.is_in_series or folders[listed.training] == 1
            }
            is_mixed = len(segments) > 1 or len(folders) > 1
            result.refs |= _refs_of(series.listed, trainings, by_path=is_mixed)
        if self.of_recipe:
            places = listing(map(globs.plain, paths.places_of(source, {})), 3)
            result.remedy_for_none = (
                f"There are no checkpoints to take in {places}. Check source.paths."
            )
        return result

    def unordered(self, checkpoints: OpenCheckpoints, final_models: bool = False) -> Series:
        """Return the checkpoints as they are typed. Raise if a path leads nowhere."""
        source, series = self.source, Series()
        if not source.paths:
            raise InputError("There are no inputs. Give checkpoint files, folders or globs.")
        limits.check("The input", "the number of checkpoints", len(source.paths), limits.INPUTS)
        missing = paths.add_checkpoints_at(
            series,
            paths.places_of(source, {}) if self.of_recipe else source.paths,
            checkpoints,
            paths.step_format_of(source),
            pattern=source.pattern,
            of_recipe=self.of_recipe,
            whole_folders=self.whole_folders,
            final_models=final_models,
        )
        if missing and not self.may_be_absent:
            raise paths.missing_path_error(f"In source.paths, {missing[0]}", source)
        return series

    def _put_in_order(
        self, series: Series, checkpoints: OpenCheckpoints, result: Listing, settings: Settings
    ) -> None:
        by_name = list(series.listed)
        paths.order_inputs(series, paths.step_format_of(self.source))
        if self.of_recipe and any(parse(each.label()).is_only_a_step for each in series.placed()):
            for listed in series.unplaced():  # a training's first save is a series already
                if not (listed.outlier_reason or parse(listed.label()).is_best_or_last):
                    listed.outlier_reason = NO_STEP
        series.notices += _left_out_notices(series, settings)
        series.skip_outliers()
        if self.of_recipe:
            result.unfinished += unfinished.saves_just_begun(series, checkpoints.open_uri)
            result.unfinished += unfinished.mark_as_watched(series, running=False)
        typed = _as_typed(by_name, series.listed)
        result.typed += typed
        if settings.has_explicit_weights:
            series.notices += _weight_order_notices(typed, by_name, series.listed)
        resolve_ambiguities(
            series, settings if self.of_recipe else _without_redundant_last(series, settings)
        )


def _left_out_notices(series: Series, settings: Settings) -> list[str]:
    """Return a notice for what lies beside the series, if the user may have meant it too."""
    if not series.listed:
        return []
    names = dict(zip(series.listed, own_names([each.path for each in series.listed]), strict=True))

    def is_just_best_or_last(listed: Listed) -> bool:
        own = [parse(name) for name in names[listed]]
        return any(name.is_best_or_last for name in own) and not any(n.own_words for n in own)

    beside = [each for each in series.listed if each.outlier_reason in (NO_STEP, BESIDE)]
    beside = [each for each in beside if not each.named]
    if settings.takes_the_newest and series.placed():
        lasts = filter(is_just_best_or_last, beside)
        if later := [each.uri for each in lasts if is_saved_later(each, series.placed()[-1])]:
            return [f"Left out, as it has no step in its name, though it is newer: {later[0]}."]
    if settings.needs_steps:
        return []
    others = [each for each in beside if not is_just_best_or_last(each)]
    if uris := [each.uri for each in others[:MOST_EXAMPLES] if each.header()]:
        return [f"Left out, as no part of the series: {listing(uris)}. To add one, name it too."]
    return []


def _as_typed(by_name: Sequence[Listed], by_age: Sequence[Listed]) -> list[Listed]:
    """Sort by argument, then by the name of the training's folder, and then oldest first."""
    positions: dict[tuple[int, str], int] = {}
    for listed in by_name:
        positions.setdefault((listed.typed_at, listed.training), len(positions))
    return sorted(by_age, key=lambda listed: positions[listed.typed_at, listed.training])


def _weight_order_notices(
    typed: Sequence[Listed], by_name: Sequence[Listed], by_age: Sequence[Listed]
) -> list[str]:
    """Return a notice that says which order numeric weights follow, if two are plausible."""
    found = [listed for listed in typed if not listed.named]
    kept = set(found)
    if found != [listed for listed in by_age if listed in kept]:
        return ["The weights follow the folders' names, which are not oldest first."]
    if found != [listed for listed in by_name if listed in kept]:
        return ["The weights go to a folder's checkpoints oldest first, not by their names."]
    return []


def _without_redundant_last(series: Series, settings: Settings) -> Settings:
    """Drop `last` if it takes every checkpoint, as the last three of three seeds does.

    Which of them is the newest then makes no difference.
    """
    if settings.rules.last != len(series.listed) or 0 < len(series.placed()) < len(series.listed):
        return settings
    return replace(settings, rules=replace(settings.rules, last=None))


def _refs_of(
    members: Sequence[Listed], trainings: Mapping[Listed, str], *, by_path: bool
) -> dict[Listed, Ref]:
    """Return a distinct ref for each checkpoint, even if its file was named twice."""
    refs, times = {}, Counter[str]()
    for listed in members:
        times[listed.uri] += 1
        label = listed.path if by_path else listed.label()
        if times[listed.uri] > 1:
            label += f" (#{times[listed.uri]})"
        training = trainings.get(listed) or None
        refs[listed] = Ref(listed.uri, step=listed.step, label=label, training=training)
    return refs


@dataclass
class StateDictLister:
    """State dicts, oldest first. A path or a URI among them is one checkpoint."""

    items: Sequence[Any]
    found: Sequence[Listed] = ()

    def list(self, checkpoints: OpenCheckpoints, request: SelectionRequest) -> Listing:
        limits.check("The input", "the number of checkpoints", len(self.items), limits.INPUTS)
        opened = [checkpoints.add(item, f"state dict {at}") for at, item in enumerate(self.items)]
        _refuse_views_of_one_model(self.items, opened)
        self.found = members = [
            Listed(each.name, "", functools.partial(_itself, each), named=True) for each in opened
        ]
        series = Series(
            listed=[*members], ordered_by="the inputs as they were given", order_is_fixed=True
        )
        refs = _refs_of(series.listed, {}, by_path=False)
        return Listing(series=[series], refs=refs, typed=members)


def _itself(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint


def _refuse_views_of_one_model(items: Sequence[Any], checkpoints: Sequence[Checkpoint]) -> None:
    """Raise if two state dicts were taken from one model without a copy, and so are the same."""
    first_with: dict[object, tuple[Any, str]] = {}
    for item, checkpoint in zip(items, checkpoints, strict=True):
        if isinstance(item, Mapping):
            tensors = [item[key] for key in tensors_in(checkpoint.sections[()])]
            # A conversion such as `.float()` copies the counters, and nothing else.
            weights = [tensor for tensor in tensors if tensor.dim()]
            memory = tuple(tensor.data_ptr() for tensor in weights or tensors)
            other, name = first_with.setdefault(memory, (item, checkpoint.name))
            if other is not item:
                raise InputError(
                    f"{name} and {checkpoint.name} share their memory, so both hold the model's "
                    "latest weights. Keep copy.deepcopy(model.state_dict()) each time."
                )
