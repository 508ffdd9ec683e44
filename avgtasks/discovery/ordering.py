"""Putting a series in order by its names, or by a `step_format`, and noting the doubts."""

from collections.abc import Sequence

from avgtasks.discovery import ambiguity, order_checks
from avgtasks.discovery.ambiguity import About, Ambiguity
from avgtasks.discovery.exclusions import set_aside_strangers
from avgtasks.discovery.names import SAVED_AGAIN, Label, parse
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import Spot, StepFormat, format_for, steps_at
from avgtasks.discovery.steps import Position, StepOrder, may_be_from_a_shell, read_paths
from avgtasks.errors import listing
from avgtasks.formats import filenames
from avgtasks.formats.sections import per_rank

_BASIS = {
    Label.STEP: "the steps in the names",
    Label.EPOCH: "the epochs in the names",
    Label.DATE: "the dates in the names",
    Label.NONE: "the numbers in the names",
}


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
    elif members := set_aside_strangers(series):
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
    if not earlier or times_saved(newest := series.placed()[-1]):
        return
    again, highest = latest[slot(earlier[-1])].known_time(), newest.known_time()
    # A resumed run goes on to the highest step, which takes longer than copying a file does.
    if again is None or highest is None or highest - again < order_checks.SAME_TIME:
        series.notices.append(
            f"The step of {earlier[-1].uri} was saved again, and that of {newest.uri} was not. "
            "If training started anew and stopped sooner, the highest steps are the old run's."
        )


def _place_by_names(
    series: Series, members: list[Listed], paths: list[str]
) -> dict[Listed, Position]:
    own_paths = [listed.path for listed in members]
    reading = read_paths(own_paths, named=all(listed.named for listed in members))
    if reading.doubt and (settled := _settled_by_headers(members, reading)):
        series.basis = "the numbers in the names that the saved counters confirm"
        return settled
    for listed, place, step in zip(members, reading.places, reading.steps, strict=True):
        if place and place.unit == reading.unit:
            listed.step, listed.place, listed.spot = step, place.key, place.spot
    series.basis = _BASIS[reading.unit[0]] if reading.unit else None
    if reading.doubt:
        examples = listing((listed.uri for listed in members if listed.place), 4)
        formats = ambiguity.offers(format_for(spots, paths) for spots in reading.candidates)
        problem = f"The order of {examples} is unclear: {reading.doubt}."
        series.doubts.append(Ambiguity(About.STEPS, problem, formats))
    return {listed: place for listed, place in zip(members, reading.places, strict=True) if place}


def _settled_by_headers(members: list[Listed], reading: StepOrder) -> dict[Listed, Position]:
    """The places by the one candidate for the step that the headers repeat, if there is one."""
    by_path = {listed.path: listed for listed in members}
    confirmed = []
    for spots in reading.candidates:
        listed = [by_path[spot.path] for spot in spots]
        if order_checks.repeat(listed, steps_at(spots)):
            confirmed.append((listed, spots))
    return _place_at(*confirmed[0]) if len(confirmed) == 1 else {}


def _place_at(members: Sequence[Listed], spots: Sequence[Spot]) -> dict[Listed, Position]:
    places = {}
    for listed, spot, step in zip(members, spots, steps_at(spots), strict=True):
        listed.set_step(step)
        listed.spot = spot
        folder, _, start = spot.before.rpartition("/")
        rest = parse(f"{start}0{spot.after}".replace("/", " ")).shape
        places[listed] = Position((step,), step, spot, (Label.NONE, 1), folder, rest)
    return places


def _compare_series(series: Series, places: dict[Listed, Position], paths: list[str]) -> None:
    """Note a doubt if the places are those of several series, or a notice if they join up."""
    keys = [place.key for place in places.values()]
    named = all(listed.named for listed in places)
    groups = ambiguity.without_side_saves(ambiguity.separate_series(list(places.values())))
    if len(groups) < 2:
        for listed in series.unplaced():
            if listed in places:
                listed.oddity = "it is numbered in another way than the longest series"
        chosen_by_user = series.settled or (named and not may_be_from_a_shell(paths))
        if groups and not chosen_by_user:
            series.doubts += ambiguity.about_the_newest(groups[0], list(places.values()), paths)
        return
    typed_in_order = named and keys == sorted(keys)
    is_soup = all(len(group) == 1 for group in groups)
    if typed_in_order and is_soup and len({place.unit for place in places.values()}) == 1:
        return
    vouched = series.settled or typed_in_order
    if not ambiguity.continue_each_other(groups, vouched=vouched):
        series.doubts.append(ambiguity.rivalry(groups, paths))
    elif not series.settled and not (is_soup and len({group[0].folder for group in groups}) == 1):
        starts = listing((group[0].spot.path for group in groups), 4)
        problem = f"These are read as one training, since their steps follow on: {starts}."
        series.doubts.append(Ambiguity(About.JOINED, problem))
