"""Putting a series in order by its names, or by a `step_format`, and noting the doubts."""

import re
from collections.abc import Callable, Sequence

from avgtasks.discovery import doubts, witnesses
from avgtasks.discovery.doubts import About, Doubt
from avgtasks.discovery.names import LABELS, SAVED_AGAIN, Label, parse
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import Spot, StepFormat, format_for, steps_at
from avgtasks.discovery.steps import Place, Reading, families_of, own_names, read_paths
from avgtasks.discovery.walking import NO_WEIGHTS
from avgtasks.errors import listing
from avgtasks.formats import filenames
from avgtasks.formats.sections import per_rank

OUR_AVERAGE = "it is an average that avgtasks wrote"
_NOT_TRAINED = {
    "its name says that it is an average": "avg ave average averaged swa soup",
    "its name says that it is a recovery or temporary file": (
        "recovery recover tmp temp partial incomplete unfinished autosave backup bak "
        "interrupt interrupted emergency exception crash hpc"
    ),
}
_BASIS = {
    Label.STEP: "the steps in the names",
    Label.EPOCH: "the epochs in the names",
    Label.DATE: "the dates in the names",
    Label.NONE: "the numbers in the names",
}
# With more families than this, as in a sweep, each is checked only when it is chosen.
_FAMILIES_TO_PROBE = 16


def put_in_order(series: Series, step_format: StepFormat | None) -> None:
    """Give each checkpoint the place that its path shows, and sort by it."""
    if not series.listed:
        return
    if ranks := filenames.rank_siblings([listed.path for listed in series.listed]):
        raise per_rank(ranks[0], listing(ranks, 2))
    paths = [listed.path for listed in series.listed]
    if step_format:
        members = series.listed
        spots = [spot for listed in members if (spot := step_format.find(listed.path))]
        places = _place_at(members, spots)
        series.basis, series.settled = f"step_format ({step_format.text})", True
    elif members := _set_aside_strangers(series):
        places = _place_by_names(series, members, paths)
    else:
        return
    _compare_series(series, places, paths)
    series.sort()
    skip_earlier_saves(series)


def skip_earlier_saves(series: Series) -> None:
    """Of a checkpoint and the one that a resumed run saved in its place, keep the later."""

    def slot(listed: Listed) -> object:
        return listed.place, SAVED_AGAIN.sub("", listed.path)

    def times_saved(listed: Listed) -> int:
        return max(map(int, SAVED_AGAIN.findall(listed.path)), default=0)

    found = [listed for listed in series.placed() if not listed.named]
    latest = {slot(listed): listed for listed in sorted(found, key=times_saved)}
    earlier = [listed for listed in found if latest[slot(listed)] is not listed]
    series.skip(earlier, "its step was saved again later")


def _set_aside_strangers(series: Series) -> list[Listed]:
    """Return those that training saved. Of the rest, what the user named stays, with no place."""
    members = list(series.listed)

    def set_aside(strangers: list[Listed], reason: str) -> None:
        if strangers and len(strangers) < len(members):
            gone = set(strangers)
            members[:] = [listed for listed in members if listed not in gone]
            if found := [listed for listed in strangers if not listed.named]:
                series.skip(found, reason)
                series.notices.append(f"Left out, as {reason}: {listing(f.uri for f in found)}.")

    for reason, words in _NOT_TRAINED.items():
        set_aside(_marked_by_name(members, set(words.split())), reason)
    set_aside(_families_that(members, Listed.is_average), OUR_AVERAGE)
    set_aside(_families_that(members, Listed.is_other_data, numbered=True), NO_WEIGHTS)
    return members


def _marked_by_name(members: Sequence[Listed], marks: set[str]) -> list[Listed]:
    """Those with one of these words in their names, unless they are the series themselves."""
    marked, others_have_numbers = [], False
    for listed, names in zip(members, own_names([each.path for each in members]), strict=True):
        words = [word for name in names for word in parse(name).words]
        # `avg_loss=0.3` is a score, and `temp=0.7` a setting.
        if not re.search(r"temp[\W_]?\d\.\d", listed.path) and any(
            word in marks and LABELS.get(following) is not Label.SCORE
            for word, following in zip(words, [*words[1:], ""], strict=False)
        ):
            marked.append(listed)
        else:
            others_have_numbers |= any(parse(name).numbers for name in names)
    return marked if others_have_numbers or 2 * len(marked) < len(members) else []


def _families_that(
    members: Sequence[Listed], test: Callable[[Listed], bool], *, numbered: bool = False
) -> list[Listed]:
    """The members that pass a test, among the families whose first and last members do."""
    families = [[members[at] for at in f] for f in families_of([each.path for each in members])]
    if not 1 < len(families) <= _FAMILIES_TO_PROBE:
        return []
    if numbered:  # a lone file is looked at when it is chosen
        families = [family for family in families if parse(family[0].label()).numbers]
    suspects = [family for family in families if test(family[-1]) and test(family[0])]
    return [listed for family in suspects for listed in family if test(listed)]


def _place_by_names(series: Series, members: list[Listed], paths: list[str]) -> dict[Listed, Place]:
    trusted = all(listed.named for listed in members)
    reading = read_paths([listed.path for listed in members], trusted=trusted)
    if reading.doubt and (settled := _settled_by_headers(members, reading)):
        series.basis = "the numbers in the names that the saved counters confirm"
        return settled
    for listed, place, step in zip(members, reading.places, reading.steps, strict=True):
        if place and place.unit == reading.unit:
            listed.step, listed.place, listed.spot = step, place.key, place.spot
    series.basis = _BASIS[reading.unit[0]] if reading.unit else None
    if reading.doubt:
        examples = listing((listed.uri for listed in members if listed.place), 4)
        formats = doubts.offers(format_for(spots, paths) for spots in reading.candidates)
        problem = f"The order of {examples} is unclear: {reading.doubt}."
        series.doubts.append(Doubt(About.STEPS, problem, formats))
    return {listed: place for listed, place in zip(members, reading.places, strict=True) if place}


def _settled_by_headers(members: list[Listed], reading: Reading) -> dict[Listed, Place]:
    """The places by the one candidate for the step that the headers repeat, if there is one."""
    by_path = {listed.path: listed for listed in members}
    confirmed = []
    for spots in reading.candidates:
        listed = [by_path[spot.path] for spot in spots]
        if witnesses.repeat(listed, steps_at(spots)):
            confirmed.append((listed, spots))
    return _place_at(*confirmed[0]) if len(confirmed) == 1 else {}


def _place_at(members: Sequence[Listed], spots: Sequence[Spot]) -> dict[Listed, Place]:
    places = {}
    for listed, spot, step in zip(members, spots, steps_at(spots), strict=True):
        listed.set_step(step)
        listed.spot = spot
        folder, _, start = spot.before.rpartition("/")
        rest = parse(f"{start}0{spot.after}".replace("/", " ")).shape
        places[listed] = Place((step,), step, spot, (Label.NONE, 1), folder, rest)
    return places


def _compare_series(series: Series, places: dict[Listed, Place], paths: list[str]) -> None:
    """Note a doubt if the places are those of several series, or a notice if they join up."""
    groups = doubts.separate_series(list(places.values()))
    if len(groups) < 2:
        return
    keys = [place.key for place in places.values()]
    typed_in_order = all(listed.named for listed in places) and keys == sorted(keys)
    is_soup = all(len(group) == 1 for group in groups)
    if typed_in_order and is_soup and len({place.unit for place in places.values()}) == 1:
        return
    vouched = series.settled or typed_in_order
    if not doubts.continue_each_other(groups, vouched=vouched):
        series.doubts.append(doubts.rivalry(groups, paths))
    elif not series.settled and not (is_soup and len({group[0].folder for group in groups}) == 1):
        starts = listing((group[0].spot.path for group in groups), 4)
        problem = f"These are read as one training, since their steps follow on: {starts}."
        series.doubts.append(Doubt(About.JOINED, problem))
