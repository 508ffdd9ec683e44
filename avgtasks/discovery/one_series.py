"""Deciding which of the checkpoints that were found are the series, and giving them their steps.

Checkpoints in one folder whose names differ only in the step are a group. The longest group is the
series. Each other group joins it, lies beside it, or is a second series, which is refused. Where no
group has two steps, the checkpoints are a soup, with one from each training.
"""

import enum
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from avgtasks.discovery.names import (
    LABELS,
    SAVED_AGAIN,
    Label,
    Name,
    are_indices,
    epoch_in,
    mask_digits,
    may_be_from_a_shell,
    names_a_training,
    natural_order,
    parse,
    words_in,
)
from avgtasks.discovery.series import MOST_EXAMPLES, AmbiguousError, Listed, Series
from avgtasks.discovery.step_format import StepFormat, StepSpan, format_for, steps_at
from avgtasks.discovery.steps import Position, Unit, own_names, positions_of
from avgtasks.errors import listing
from avgtasks.formats import filenames
from avgtasks.formats.sections import per_rank_error

OUR_AVERAGE = "it is an average that avgtasks wrote"
NO_STEP = "it has no step among the others"
BESIDE = "it lies beside the series"
_AVERAGE = "its name says that it is an average"
_RECOVERY = "its name says that it is a recovery or temporary file"
# For each reason to leave a file out, the words in its name that show it.
_WORDS_BY_REASON = {
    _AVERAGE: "avg ave average averaged mean swa soup".split(),
    _RECOVERY: (
        "recovery recover tmp temp partial incomplete unfinished autosave backup bak "
        "interrupt interrupted preempt preempted emergency exception crash crashed hpc"
    ).split(),
}
# `avg_val_f1=0.9` is a score, `temp0.7` a setting, and `avg_pool` a layer.
_OTHER_MEANING = re.compile(
    r"(average|avg|ave|mean|temp)(([a-z_]*[a-z]\d?)?[\W_]?\d+\.\d|[\W_]?pool)", re.I
)
_ORDERED_BY = {
    Label.STEP: "the steps in the names",
    Label.EPOCH: "the epochs in the names",
    Label.DATE: "the dates in the names",
    Label.NONE: "the numbers in the names",
}
# With more groups than this, as in a sweep, each checkpoint is opened only when it is chosen.
_MOST_GROUPS_TO_OPEN = 16


@dataclass(eq=False)
class _Group:
    """Checkpoints whose names differ only in the step, oldest first; or one that has no step."""

    members: list[Listed]
    # Empty without a step.
    positions: list[Position]
    # The path of its newest, without the folders that all checkpoints share.
    own_path: str
    # The name that has the step, with a 0 for that; or else the last name.
    name: Name

    @property
    def keys(self) -> list[tuple[float, ...]]:
        return [position.key for position in self.positions]

    @property
    def newest(self) -> Position:
        return self.positions[-1]

    @property
    def folder(self) -> str:
        return self.members[-1].training

    @property
    def is_series(self) -> bool:
        return len(set(self.keys)) > 1

    @property
    def longest_gap(self) -> float:
        return max((b[0] - a[0] for a, b in itertools.pairwise(self.keys)), default=0)

    @property
    def has_a_seed(self) -> bool:
        """Whether its path has a seed, a fold or the like, so that it continues no other group."""
        return any(parse(name).last(Label.VARIANT) for name in self.own_path.split("/"))

    @property
    def is_just_best_or_last(self) -> bool:
        return self.name.is_best_or_last and not self.name.own_words

    @property
    def words_before_step(self) -> frozenset[str]:
        return parse(self.newest.span.before.rpartition("/")[2]).own_words


def read_series(series: Series, step_format: StepFormat | None) -> None:
    """Give the series' members their steps, mark what lies beside them, and note any ambiguity."""
    paths = [listed.path for listed in series.listed]
    if not paths:
        return
    if ranks := filenames.rank_siblings(paths):
        raise per_rank_error(ranks[0], listing(ranks, 2))
    groups = _groups(series.listed, step_format)
    if step_format:
        _read_by_format(series, groups)
        series.ordered_by, series.order_is_fixed = f"step_format ({step_format.text})", True
    elif _are_typed_in_order(series.listed, groups):
        _place(series, groups)
    else:
        groups = _without_ours_and_data(groups)
        marked = _marked(groups)
        for group, reason in marked.items():
            _set_aside(group, reason)
        groups = [group for group in groups if group not in marked]
        if any(group.is_series for group in groups):
            averages = [group for group, reason in marked.items() if reason == _AVERAGE]
            _read_longest(series, groups, averages)
        else:
            _read_soup(series, groups)
    series.sort()


def split_by_training(members: Sequence[Listed], form: StepFormat | None) -> list[list[Listed]]:
    """Return the checkpoints of each training's folder, for a source that has several."""
    groups = _groups(members, form) if members else []
    with_steps = {group.folder for group in groups if group.is_series}
    by_folder = defaultdict(list)
    for listed in members:
        # `seed_0/best.pt` lies beside the series in `seed_0/checkpoints`.
        below = (folder for folder in with_steps if folder.startswith(f"{listed.training}/"))
        is_own = listed.training in with_steps or listed.named
        by_folder[listed.training if is_own else min(below, default=listed.training)].append(listed)
    return list(by_folder.values())


def _groups(members: Sequence[Listed], step_format: StepFormat | None) -> list[_Group]:
    """Group checkpoints by all that their paths say besides the step. Set each one's `training`."""
    paths = [listed.path for listed in members]
    positions: Sequence[Position | None]
    if step_format:
        positions = _positions_at([span for path in paths if (span := step_format.find(path))])
    else:
        found = zip(members, positions_of(paths), strict=True)
        positions = [None if at and _numbers_trainings(each, at) else at for each, at in found]
    count_in = Counter(path.rpartition("/")[0] for path in paths)
    rows = zip(members, positions, own_names(paths), strict=True)
    groups: dict[object, _Group] = {}
    for listed, position, own in sorted(rows, key=lambda row: row[1].key if row[1] else ()):
        masked = f"{position.span.before}0{position.span.after}" if position else listed.path
        names = masked.split("/")
        level = position.span.before.count("/") if position else len(names) - 1
        name, below = parse(names[level]), names[level + 1 :]
        listed.training = _training_of(listed, level, position, count_in)
        key: object = listed
        if position:
            parts = tuple(parse(part).shape for part in below)
            what = name.own_words, name.is_best_or_last, filenames.is_derived_copy(name.text), parts
            key = listed.training, position.unit, position.settings, what
        group = groups.setdefault(key, _Group([], [], "", name))
        group.members.append(listed)
        group.positions += [position] if position else []
        group.own_path, group.name = "/".join(own), name
    return list(groups.values())


def _numbers_trainings(listed: Listed, position: Position) -> bool:
    """Whether a folder's number counts trainings, as in `train2/` or in `7/weights/best.pt`."""
    span = position.span
    name = parse(span.path.split("/")[span.before.count("/")])
    below = span.after.split("/")[1:]
    if name.is_only_a_step or not (below or listed.folder):
        return False
    is_in_a_word = not name.has_step and any(number.in_word for number in name.numbers[-1:])
    return is_in_a_word or any(parse(part).is_best_or_last for part in below)


def _positions_at(spans: Sequence[StepSpan]) -> list[Position]:
    """Return the positions whose steps are at these spans."""
    steps = zip(steps_at(spans), spans, strict=True)
    return [Position((step,), span, Unit(Label.NONE)) for step, span in steps]


def _training_of(
    listed: Listed, level: int, position: Position | None, count_in: Counter[str]
) -> str:
    """Return the folder of a checkpoint's training. `level` is the name that has its step."""
    names = listed.path.split("/")
    name = parse(names[level])
    if listed.folder and not position and not name.is_best_or_last:
        level += 1  # a model's folder without a step, such as `math/`, is a training's result
    while position and level:
        above = parse(names[level - 1])
        numbers = [n.value for n in above.numbers if n.label not in (Label.RUN, Label.VARIANT)]
        is_alone = count_in["/".join(names[:level])] == 1
        repeats_the_step = is_alone and position.key[-1] in numbers  # as in `500/model_500.pt`
        is_just_best = above.is_best_or_last and not above.own_words and not above.numbers
        if not (above.is_only_a_step or repeats_the_step or is_just_best):
            break
        level -= 1
    start = listed.uri.removesuffix(listed.path) if listed.uri.endswith(listed.path) else ""
    return (start + "/".join(names[:level])).rstrip("/") or "."


def _place(series: Series, groups: Sequence[_Group]) -> None:
    """Give the members of some groups their steps. The first group leads."""
    series.ordered_by = _ORDERED_BY[groups[0].newest.unit.label]
    with_series = {group.folder for group in groups if group.is_series and not _are_jobs(group)}
    for group in groups:
        for listed, position in zip(group.members, group.positions, strict=True):
            listed.step, listed.sort_key = position.step, position.key
            listed.step_span, listed.is_in_series = position.span, group.folder in with_series
    if problem := groups[0].newest.problem:
        examples = listing((listed.uri for listed in groups[0].members), MOST_EXAMPLES)
        readings = zip(*(position.candidates for position in groups[0].positions), strict=False)
        formats = [format_for(spans, _paths_in(series)) for spans in readings]
        problem = f"The order of {examples} is unclear: {problem}."
        series.ambiguities.append(AmbiguousError(problem, formats, only_order=True))


def _are_jobs(group: _Group) -> bool:
    """Whether it is folders called `0`, `1` and so on, as Hydra calls a sweep's jobs."""
    is_folder = bool(group.members[-1].folder) or "/" in group.newest.span.after
    return is_folder and group.name.text.isdigit() and are_indices(key[0] for key in group.keys)


def _set_aside(group: _Group, reason: str) -> None:
    for listed in group.members:
        listed.outlier_reason = reason


def _paths_in(series: Series) -> list[str]:
    return [listed.path for listed in series.listed]


def _have_distinct_steps(groups: Sequence[_Group]) -> bool:
    keys = [key for group in groups for key in set(group.keys)]
    return len({group.newest.unit for group in groups}) == 1 and len(keys) == len(set(keys))


def _read_by_format(series: Series, groups: list[_Group]) -> None:
    """Place all that a format matches. They are one series if no step comes twice."""
    _place(series, groups)
    for group in groups:  # a format does not say which of the other numbers is a seed
        counts = Counter(group.keys)
        if max(counts.values()) > 1 and not any(map(SAVED_AGAIN.search, _paths_in(series))):
            for listed in group.members:
                listed.is_in_series = False
    if not _have_distinct_steps(groups):
        is_soup = not any(group.is_series for group in groups)
        _note_several(series, groups, only_order=is_soup)


def _are_typed_in_order(members: Sequence[Listed], groups: Sequence[_Group]) -> bool:
    """Whether a person, and no shell, named the checkpoints with their steps rising."""
    if not all(listed.named for listed in members) or not all(g.positions for g in groups):
        return False
    if may_be_from_a_shell([listed.path for listed in members]) or groups[0].newest.problem:
        return False
    return _have_distinct_steps(groups) and _rise_as_listed(members, groups)


def _rise_as_listed(members: Sequence[Listed], groups: Sequence[_Group]) -> bool:
    key_of = {each: key for g in groups for each, key in zip(g.members, g.keys, strict=True)}
    keys = [key_of[listed] for listed in members if listed in key_of]
    return keys == sorted(keys)


def _without_ours_and_data(groups: list[_Group]) -> list[_Group]:
    """Set aside our own averages, and numbered files of other data, by each group's two ends."""
    if not 1 < len(groups) <= _MOST_GROUPS_TO_OPEN:
        return groups

    def all_are(test: Callable[[Listed], bool], group: _Group) -> bool:
        return test(group.members[-1]) and test(group.members[0])

    reasons = {}
    for group in groups:
        if all_are(Listed.is_average, group):
            reasons[group] = OUR_AVERAGE
        elif group.positions and all_are(Listed.is_other_data, group):
            reasons[group] = "it holds no weights that can be read"
    if len(reasons) == len(groups):
        return groups
    for group, reason in reasons.items():
        _set_aside(group, reason)
    return [group for group in groups if group not in reasons]


def _marked(groups: Sequence[_Group]) -> dict[_Group, str]:
    """Return the groups whose names mark them as averages or recovery files, with that reason.

    A word does not count in the name of the series itself, as in `crash_detector_N`.
    """
    marked: dict[_Group, str] = {}
    for reason, words in _WORDS_BY_REASON.items():
        having = [group for group in groups if _has_word(group.own_path, words)]
        others = [group for group in groups if group not in {*having, *marked}]
        others_are_saves = any(
            group.is_series or (group.name.is_only_a_step and not group.name.is_best_or_last)
            for group in others
        )
        is_the_series = any(group.is_series for group in having)
        if others_are_saves or (len(others) > len(having) and not is_the_series):
            marked |= dict.fromkeys(having, reason)
    return marked


def _has_word(path: str, words: Sequence[str]) -> bool:
    """Whether a path has one of these words, other than in a score's name such as `avg_loss`."""
    in_path = words_in(_OTHER_MEANING.sub("_", path))
    return any(
        word in words and LABELS.get(following) is not Label.SCORE
        for word, following in itertools.pairwise([*in_path, ""])
    )


class _Relation(enum.Enum):
    """How a group stands to the series."""

    MEMBER = enum.auto()
    BESIDE = enum.auto()
    RIVAL = enum.auto()


def _read_longest(series: Series, groups: list[_Group], averages: list[_Group]) -> None:
    """Take the longest series, and decide what each of the other groups is."""

    def likeliest(group: _Group) -> tuple[object, ...]:
        is_regular = not (group.name.is_best_or_last or filenames.is_derived_copy(group.own_path))
        return is_regular, len(group.members), group.newest.unit.width

    main = max((group for group in groups if group.is_series), key=likeliest)
    parts = _resumed_parts(main, groups)
    if len(parts) > 1:
        starts = listing((part.members[0].uri for part in parts), MOST_EXAMPLES)
        series.notices.append(f"Read as one training, since their steps follow on: {starts}.")
    arguments = {listed.typed_at for part in parts for listed in part.members}
    rivals = [group for group in averages if _may_continue(group, parts[-1])]
    members = list(parts)
    for group in (group for group in groups if group not in parts):
        if not group.is_series and group.members[0].typed_at not in arguments:
            group.members[0].named = True  # its own argument stands for it
        nearest = next((part for part in parts if part.folder == group.folder), parts[-1])
        relation = _relation(group, nearest)
        if relation is _Relation.MEMBER:
            members.append(group)
        elif relation is _Relation.RIVAL:
            rivals.append(group)
        else:
            _set_aside(group, BESIDE if group.positions else NO_STEP)
            is_its_own = group.is_just_best_or_last and group.folder == nearest.folder
            group.members[0].is_in_series = is_its_own
    for rival in rivals:
        for listed in rival.members:
            listed.outlier_reason = None
    _place(series, members + [g for g in rivals if g.newest.unit == main.newest.unit])
    if rivals:
        found = [g for g in (main, *rivals) if not all(listed.named for listed in g.members)]
        _note_several(series, [*parts, *rivals], only_order=len(found) < 2)


def _resumed_parts(main: _Group, groups: Sequence[_Group]) -> list[_Group]:
    """Return the likes of `version_0` and `version_1`, if their steps follow on without a gap."""

    def place(group: _Group) -> str:
        return f"{group.folder}/{group.newest.settings}"

    def is_alike(group: _Group) -> bool:
        same_name = group.name.shape == main.name.shape and group.newest.unit == main.newest.unit
        return same_name and mask_digits(place(group)) == mask_digits(place(main))

    parts = [group for group in groups if group.positions and is_alike(group)]
    parts.sort(key=lambda group: natural_order(place(group)))
    usual_gap = max(part.longest_gap for part in parts)
    gaps = [later.keys[0][0] - earlier.keys[-1][0] for earlier, later in itertools.pairwise(parts)]
    follow_on = all(0 < gap <= usual_gap for gap in gaps)
    return parts if follow_on and not main.has_a_seed else [main]


def _relation(group: _Group, main: _Group) -> _Relation:
    """Decide how a group stands to the series."""
    if not group.positions:
        return _Relation.BESIDE
    if filenames.is_derived_copy(group.own_path) and not filenames.is_derived_copy(main.own_path):
        is_same_model = all(
            map(filenames.is_derived_copy, group.name.own_words - main.name.own_words)
        )
        # If the series itself cannot be read, as with shards, the user has to choose the copies.
        are_spare = (
            is_same_model and set(group.keys) <= set(main.keys) and main.members[-1].header()
        )
        return _Relation.BESIDE if are_spare or not group.is_series else _Relation.RIVAL
    is_comparable = group.newest.unit == main.newest.unit
    if group.name.is_best_or_last and group.name.own_words <= main.name.own_words:
        has_new_steps = not set(group.keys) <= set(main.keys)
        if is_comparable and group.folder == main.folder and has_new_steps:
            # A number without a label that is far ahead, as in `best_94`, may be a score.
            is_near = group.keys[-1][0] - main.keys[-1][0] <= main.longest_gap
            return _Relation.MEMBER if group.name.has_step or is_near else _Relation.RIVAL
        return _Relation.BESIDE
    if _is_second_schedule(group, main):
        return _Relation.BESIDE
    is_another_training = group.name.shape == main.name.shape and is_comparable
    is_rival = group.is_series or is_another_training or _may_continue(group, main)
    return _Relation.RIVAL if is_rival else _Relation.BESIDE


def _may_continue(group: _Group, main: _Group) -> bool:
    """Whether a group with another name goes on with the numbering, as `epoch_12_oom` may."""
    if not group.positions or group.newest.unit != main.newest.unit:
        return False
    if group.keys[-1] <= main.keys[-1]:
        return False
    comes_next = group.name.has_step and group.keys[0][0] - main.keys[-1][0] <= main.longest_gap
    return comes_next or group.words_before_step == main.words_before_step


def _is_second_schedule(group: _Group, main: _Group) -> bool:
    """Whether a group is the series' own model, as fairseq's `checkpoint3` beside `checkpoint_3_9`.

    Both must show the epoch, and the group may get at most one epoch further.
    """
    own, other = group.newest, main.newest
    is_named_alike = (group.folder, group.name.own_words) == (main.folder, main.name.own_words)
    one_has_a_label = (own.unit.label is Label.NONE) != (other.unit.label is Label.NONE)
    if not is_named_alike or own.unit == other.unit or one_has_a_label:
        return False
    own_epoch, main_epoch = _epoch_of(own), _epoch_of(other)
    return own_epoch is not None and main_epoch is not None and own_epoch <= main_epoch + 1


def _epoch_of(position: Position) -> float | None:
    if position.unit == Unit(Label.NONE, width=1):  # `checkpoint3`
        return position.step
    if position.unit == Unit(Label.NONE, width=2):  # `checkpoint_3_900`
        numbers_before = parse(position.span.before.rpartition("/")[2]).numbers
        return numbers_before[-1].value if numbers_before else None
    return epoch_in(position.span.path)


def _note_several(series: Series, groups: Sequence[_Group], *, only_order: bool) -> None:
    """Note that some groups are not one series, with a format for each and one for them all."""
    by_name = sorted(groups, key=lambda group: natural_order(group.newest.span.path))
    # The longest is most likely the one that is meant, and of equal ones, the last by name.
    likeliest = sorted(reversed(by_name), key=lambda group: len(group.members), reverse=True)
    readings = [group.positions for group in likeliest[:MOST_EXAMPLES]]
    if _have_distinct_steps(groups):
        readings.append([position for group in groups for position in group.positions])
    formats = [format_for([each.span for each in spans], _paths_in(series)) for spans in readings]
    examples = listing((group.members[-1].uri for group in by_name), MOST_EXAMPLES)
    count = "two" if len(groups) == 2 else len(groups)
    kind = "trainings" if len({group.folder for group in groups}) == len(groups) else "series"
    problem = f"The checkpoints seem to be from {count} {kind}, as in {examples}."
    series.ambiguities.append(AmbiguousError(problem, formats, only_order=only_order))
    if only_order and any(group.is_series for group in groups):
        series.notices.append(f"{problem} They are averaged together, as they were named.")


def _read_soup(series: Series, groups: list[_Group]) -> None:
    """Take one checkpoint from each training, or else all those in one folder."""
    families = defaultdict(list)
    for listed in (listed for group in groups for listed in group.members if not listed.named):
        families[listed.typed_at, parse(listed.path.rpartition("/")[2]).shape].append(listed)
    repeated = [
        family
        for (_, shape), family in families.items()
        if len(family) > 1 and ("\0" in shape or len({each.training for each in family}) > 1)
    ]
    found = [listed for family in families.values() for listed in family]
    if len(repeated) == 1:
        _set_aside_loose_files(found, repeated[0])
    groups = [group for group in groups if not group.members[0].outlier_reason]

    kept = [listed for listed in found if not listed.outlier_reason]
    for _, own in itertools.groupby(sorted(kept, key=_argument), _argument):
        count_by_training = Counter(listed.training for listed in own)
        training, count = count_by_training.most_common(1)[0]
        if count > 1 and (len(count_by_training) > 1 or len(repeated) > 1):
            uris = listing((each.uri for each in kept if each.training == training), MOST_EXAMPLES)
            spans = [position.span for group in groups for position in group.positions]
            formats = [format_for(spans, _paths_in(series))] if spans else []
            problem = (
                f"The checkpoints are neither one series nor one from each training: {uris} are "
                "in one folder."
            )
            series.ambiguities.append(AmbiguousError(problem, formats))
            return
    # Beside `model.pt`, the number in `model_1.pt` says too little.
    all_are_saves = all(group.positions or group.name.is_best_or_last for group in groups)
    if with_steps := [g for g in groups if g.positions and (g.name.has_step or all_are_saves)]:
        _place_soup(series, with_steps)
    if all(group.is_just_best_or_last or group.name.is_only_a_step for group in groups):
        for group in groups:  # `best.pt` and `last.pt` in one folder are one training's
            group.members[0].is_in_series = not group.has_a_seed


def _argument(listed: Listed) -> int:
    return listed.typed_at


def _set_aside_loose_files(found: Sequence[Listed], family: Sequence[Listed]) -> None:
    """Set aside the likes of `pretrained.pt`, beside `seed_N.pt` or above `seed_N/model.pt`."""
    folders, members = {listed.training for listed in family}, set(family)
    for listed in found:
        is_loose = listed not in members and not listed.folder
        is_near = any(f"{folder}/".startswith(f"{listed.training}/") for folder in folders)
        is_near = is_near or listed.training == "."
        if is_loose and is_near and listed.typed_at == family[0].typed_at:
            listed.outlier_reason = BESIDE


def _place_soup(series: Series, groups: list[_Group]) -> None:
    """Give single checkpoints their steps. Note it if those do not say which is the newest."""
    units = [group.newest.unit for group in groups]
    unit = max(units, key=lambda unit: (unit.label is not Label.NONE, units.count(unit)))
    groups = [group for group in groups if group.newest.unit == unit]
    _place(series, groups)
    if len(groups) == 1:
        return
    by_name = sorted(series.listed, key=lambda listed: natural_order(listed.path))
    are_named = all(listed.named for listed in series.listed)
    starts = {mask_digits(group.newest.span.before) for group in groups}
    is_one_training = len(starts) == 1 and not names_a_training(groups[0].own_path)
    follow_on = is_one_training and _rise_as_listed(by_name, groups)
    is_in_order = follow_on or (are_named and _rise_as_listed(series.listed, groups))
    if not (is_in_order and _have_distinct_steps(groups)):
        _note_several(series, groups, only_order=True)
