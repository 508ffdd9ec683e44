from collections import Counter
from dataclasses import replace

import pytest
from support import loops
from support.loops import File, Loop, judge_newest, judge_scores, play, seen_with

from avgtasks.discovery.scores.evidence import Evidence, MetricHistory, MetricPoint
from avgtasks.discovery.scores.lookup import read_scores, unexplained_restart
from avgtasks.discovery.scores.matching import choose_rule
from avgtasks.discovery.scores.stale_after_resume import abandoned_branch

UNBROKEN = ("finished", "running", "killed")


@pytest.fixture(scope="module")
def sample():
    played = [(loop, play(loop)) for loop in loops.some_loops(700)]
    return [(loop, run) for loop, run in played if loops.can_be_ranked(run)]


def untimed(names, steps, values=None, finished=True):
    """A run whose files have no times. Each value is its own position, unless others are given."""
    steps = list(steps)
    pairs = zip(steps, values or range(len(steps)), strict=True)
    points = [MetricPoint(step, value, 60.0 * at) for at, (step, value) in enumerate(pairs)]
    return Evidence(
        [File(name, False, {}, None) for name in names], MetricHistory(points), finished
    )


def scores_of(evidence):
    return read_scores(choose_rule(evidence).rule.steps, evidence, "loss")


@pytest.mark.parametrize("times", loops.USABLE_TIMES)
def test_with_times_no_score_is_wrong_and_most_are_right(sample, times):
    outcomes = [(loop, judge_scores(seen_with(times, run, loop.seed))) for loop, run in sample]
    assert [loop for loop, outcome in outcomes if outcome == "wrong"] == []
    unbroken = Counter(outcome for loop, outcome in outcomes if loop.ending in UNBROKEN)
    assert unbroken["right"] > 0.9 * unbroken.total()


@pytest.mark.parametrize("times", ["absent", "uploaded at the end"])
def test_without_times_no_score_is_wrong_nor_the_newest_where_steps_show_a_resume(sample, times):
    for loop, run in sample:
        seen = seen_with(times, run, loop.seed)
        # Its files from 0 match a baseline and the scores from 1, as another loop's would.
        stopped_before_a_score = loop.baseline and loop.save_first and not run.finished
        assert judge_scores(seen) != "wrong" or stopped_before_a_score, loop
        assert judge_newest(seen) != "wrong" or not seen.evidence().history.rewinds, loop


def test_a_resume_that_has_logged_a_step_again_leaves_no_abandoned_file_in(sample):
    shown = [run for _, run in sample if run.evidence().history.open_rewind]
    outcomes = Counter(map(judge_newest, shown))
    assert outcomes["wrong"] == 0
    assert outcomes["right"] > outcomes.total() / 3


@pytest.mark.parametrize("times", loops.USABLE_TIMES + loops.OTHER_TIMES)
def test_the_newest_of_an_unbroken_run_are_never_taken_for_abandoned(sample, times):
    for loop, run in sample:
        if loop.ending in UNBROKEN:
            evidence = seen_with(times, run, loop.seed).evidence()
            assert abandoned_branch(evidence, "loss", by_age=True, ranked=True) is None, loop


@pytest.mark.parametrize("epochs_off", [-3, -1, -0.5, 0.5, 1, 3])
@pytest.mark.parametrize("name_from", [0, 1])
def test_no_skew_misleads_a_finished_run_that_saves_every_epoch(name_from, epochs_off):
    run = play(Loop(name_from=name_from))
    run.files = [replace(f, saved_at=f.saved_at + epochs_off * run.period) for f in run.files]
    assert judge_scores(run) in (("right", "refused") if name_from else ("right",))


def test_only_a_sample_of_a_long_run_is_opened():
    class Watched:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            if name in ("counters", "saved_at"):
                opened.add(self.file.step)
            return getattr(self.file, name)

    opened, run = set(), play(Loop(epochs=500, name_from=1, header_from=1, ending="running"))
    evidence = replace(run.evidence(), saves=[Watched(file) for file in run.files])
    assert choose_rule(evidence).rule.offset == -1
    assert abandoned_branch(evidence, "loss", by_age=True, ranked=True) is None
    assert len(opened) <= 20


def test_a_summary_without_a_step_is_not_the_first_epochs_score():
    first, *others = scores_of(untimed(range(4), [0, 1, 2, 3, 0]))
    assert ("summary" in first, others) == (True, [1, 2, 3])


def test_a_baseline_is_not_the_score_of_an_epoch_without_validation():
    found = read_scores(range(9), untimed(range(9), [0, 2, 5, 8]), "loss")
    assert [score for score in found if not isinstance(score, str)] == [1, 2, 3]


def test_the_reloaded_best_model_does_not_lend_the_last_its_score():
    assert scores_of(untimed([1, 2, 3], [1, 2, 3, 3], [0.5, 0.2, 0.4, 0.2])) == [0.5, 0.2, 0.4]


@pytest.mark.parametrize(
    "steps",
    [
        [0, 2, 1, 3, 5, 4, 6, 7],  # an evaluator whose results come in any order
        [*range(8), 2, 4, 6],  # the best three, scored again
        [step for step in range(8) for _ in range(3)],  # several values at each step
        [0, 1, 2, 3, 0, 4, 5, 6, 7],  # a baseline on resuming
    ],
)
def test_steps_that_go_back_without_a_resume(steps):
    evidence = untimed(range(8), steps)
    assert abandoned_branch(evidence, "loss", by_age=True, ranked=True) is None
    assert unexplained_restart(range(8), evidence) is None
    assert scores_of(evidence)[1:] == [evidence.history.values[step] for step in range(1, 8)]


def test_a_restart_counts_unless_times_show_that_the_files_started_again_too():
    twice = [*range(6), *range(6)]
    assert unexplained_restart(range(12), untimed(range(12), twice)).step == 0
    assert unexplained_restart(range(6), untimed(range(6), twice)).step == 0
    assert unexplained_restart(range(1, 6), untimed(range(1, 6), [1, 2, 3, 4, 1])).step == 1
    assert unexplained_restart(range(6), untimed(range(6), twice[:9], finished=False)).step == 0


@pytest.mark.parametrize(
    ("names", "steps", "finished"),
    [
        (range(0, 10, 2), range(10), False),
        (range(0, 10, 3), range(10), False),
        (range(1, 11, 3), range(1, 11), False),
        (range(11), range(0, 11, 2), True),
        ([3, 6, 9, 10], range(1, 11), True),
        (range(1, 11), range(10), True),
    ],
)
def test_without_times_the_numbers_must_match_one_to_one(names, steps, finished):
    assert choose_rule(untimed(names, steps, finished=finished)) is None
    assert choose_rule(untimed(names, names, finished=finished)).rule.offset == 0


def test_times_dispute_a_rule_that_the_numbers_barely_allow():
    """The first save is from before training, names count from 1, and steps from 0."""
    points = [MetricPoint(step, step % 3, 60.0 * (step + 1)) for step in range(18)]
    files = [File(name, False, {}, 60.0 * name + 1.5) for name in (0, 1, 6, 11, 16)]
    chosen = choose_rule(Evidence(files, MetricHistory(points), finished=False))
    assert chosen is None or chosen.rule.offset == -1


def test_an_upload_in_the_names_order_before_the_scores_is_no_resume():
    by_name = sorted(range(1, 14), key=str)
    files = [File(name, False, {}, 0.1 + 0.2 * by_name.index(name)) for name in range(1, 14)]
    history = MetricHistory(MetricPoint(step, step, 5 + 0.2 * step) for step in range(1, 14))
    assert abandoned_branch(Evidence(files, history, True), "loss", True, True) is None
