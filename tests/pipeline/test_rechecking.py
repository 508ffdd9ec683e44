"""A change of code or data that matters is acted on, and one that does not makes no version."""

import json
import random
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import prefect
import pytest
from support import language
from support.team import MINE, MODEL, TEACHER

BUGGY = TEACHER.replace('act="ReLU"', 'act="Tanh"')
COUNTED = TEACHER.replace(
    "def score(model):", "def score(model):\n    open('calls', 'a').write('x')"
)


def evaluations():
    count = len(Path("calls").read_text()) if Path("calls").exists() else 0
    Path("calls").unlink(missing_ok=True)
    return count


def test_a_version_exported_with_a_bug_does_not_win_once_the_bug_is_fixed(team):
    mine = team.write_model(TEACHER)
    state = mine.build().state_dict()
    team.run(team.log_near(state, 0.05), **MINE)
    better = team.log_near(state, 0.01, seed=1)
    team.write_model(BUGGY)
    team.run(better, **MINE | {"promote": {"min_gain": 1}})
    team.write_model(TEACHER)
    fixed = team.run(better, **MINE)
    assert (fixed.version, fixed.created, team.holder()) == (3, True, 3)
    assert mine.score(team.served()).item() == pytest.approx(fixed.metrics["loss"])
    team.write_model(BUGGY)
    assert (team.run(better, **MINE).version, team.versions(), team.holder()) == (2, [1, 2, 3], 3)


def test_edits_that_change_nothing_make_no_version_and_cost_one_score(team):
    run_id = team.log_near(team.write_model(COUNTED).build().state_dict(), 0.05)
    sections = MINE | {"average": {"search": "greedy"}}
    team.run(run_id, **sections)
    evaluations()
    refactored = COUNTED.replace("self.act(self.first(x))", "self.act(1 * self.first(x))")
    for source in (COUNTED, refactored):
        team.write_model(source)
        reason = team.run(run_id, **sections).reason
        assert re.fullmatch(r"Nothing new: version 1 .* last scored on 20\S+ at \S+ UTC\.", reason)
        assert evaluations() == 1
    assert (team.versions(), len(team.result_runs()), len(team.history(1))) == ([1], 1, 1)


def test_a_tick_checks_twice_a_day_and_recheck_sets_that_for_every_run(team):
    run_id = team.log_near(team.write_model(COUNTED).build().state_dict(), 0.05)
    team.run(run_id, **MINE)

    def checks(hours_since, tags=(), **recheck):
        if hours_since is not None:
            then = datetime.now(UTC) - timedelta(hours=hours_since)
            tag = "avgtasks.rechecked.champion"
            team.client.set_model_version_tag(team.name, "1", tag, then.isoformat())
        evaluations()
        with prefect.tags(*tags):
            outcome = team.run_flow(run_id, **MINE | {"evaluate": MINE["evaluate"] | recheck})
        assert outcome.outcome == "unchanged"
        return evaluations()

    tick = ["auto-scheduled"]
    assert [checks(11, tick), checks(13, tick), checks(None, tick), checks(None)] == [0, 1, 0, 1]
    assert [checks(2, recheck="3h"), checks(2, tick, recheck="90m")] == [0, 1]
    assert checks(999, recheck="never") == 0


def test_an_edit_that_shows_only_on_the_evaluators_data_makes_a_version(team):
    mine = team.write_model(TEACHER)
    run_id = team.log_near(mine.build().state_dict(), 0.05)
    team.run(run_id, **MINE)
    one_row = f"self.first(x.where(x != {mine.X[400, 0].item()!r}, 0))"
    team.write_model(TEACHER.replace("self.first(x)", one_row).replace("Y = ", "Y = 1 * "))
    assert team.run(run_id, **MINE).version == 2


def test_without_an_example_or_an_evaluator_the_code_decides(team):
    run_id = team.log_near(team.write_model(TEACHER).build().state_dict(), 0.05)
    versions = []
    for source in (TEACHER, f"{TEACHER}\n# a comment", TEACHER.replace("first(x))", "first(-x))")):
        team.write_model(source)
        versions.append(team.run(run_id, model={"factory": "mine:build"}).version)
    assert versions == [1, 1, 2]


@pytest.mark.long
def test_a_setting_that_nothing_can_be_run_to_show_gives_a_new_version(team):
    warm = "def warm(): net = build(); net.temperature = float(open('setting').read()); return net"
    mine = team.write_model(TEACHER + warm)
    run_id, versions = team.log_near(mine.build().state_dict(), 0.05), []
    for setting in ("1", "1", "0.5"):
        Path("setting").write_text(setting)
        versions.append(team.run(run_id, model={"factory": "mine:warm"}).version)
    assert versions == [1, 1, 2]


def test_an_evaluator_whose_helper_is_edited_searches_and_judges_again(team):
    state = team.write_model(TEACHER).build().state_dict()
    (team.folder / "judge.py").write_text(
        "import mine, sign\nscore = lambda m: sign.of(mine.score(m))"
    )
    run_id, outcomes = team.log_near(state, 0.05), []
    sections = MINE | {"evaluate": {"function": "judge:score", "metric": "loss"}}
    for expression in ("loss", "7 + loss.double()", "-loss"):
        (team.folder / "sign.py").write_text(f"of = lambda loss: {expression}")
        outcomes.append(team.run(run_id, average={"search": "greedy"}, **sections))
    assert [outcome.version for outcome in outcomes] == [1, 1, 2]
    assert outcomes[1].metrics["loss"] == pytest.approx(7 + outcomes[0].metrics["loss"])
    assert (len(json.loads(team.version(2).tags["avgtasks.inputs"])), team.holder()) == (1, 2)


def test_a_factory_corrected_in_a_notebook_gives_a_new_version(team, monkeypatch):
    mine, notebook = team.write_model(TEACHER), sys.modules["__main__"]
    run_id = team.log_near(mine.build().state_dict(), 0.01)
    monkeypatch.setattr(notebook, "network", mine.network, raising=False)
    for name in ("make", "SETTINGS"):
        monkeypatch.setattr(notebook, name, None, raising=False)
    exec("def make(): return network(SETTINGS['act'])", vars(notebook))
    sections, versions = MINE | {"model": MINE["model"] | {"factory": "__main__:make"}}, []
    for act in ("Tanh", "ReLU", "ReLU"):
        notebook.SETTINGS = {"act": act}
        versions.append(team.run(run_id, **sections).version)
    assert (versions, team.holder()) == ([1, 2, 2], 2)


SHIFTED = TEACHER.replace("(model(X) - Y)", "(model(X) - Y - float(open('shift').read()))")
SHIFTED += "\ndef held_out(model): return (model(X) - Y - 0.9).square().mean()"


@pytest.mark.parametrize("promote", [{}, {"function": "mine:held_out"}], ids=["same", "held out"])
def test_refreshed_data_is_searched_again(team, promote):
    run_id, state = team.start(), team.write_model(SHIFTED).build().state_dict()
    for epoch in range(2):
        team.log_epoch(run_id, epoch, state | {"last.bias": state["last.bias"] + epoch}, score=0)

    def run(shift, force=False):
        Path("shift").write_text(shift)
        sections = MINE | {"average": {"search": "greedy"}, "promote": promote}
        outcome = team.run(run_id, force, **sections)
        return outcome.version, outcome.outcome

    assert [run("0"), run("0", force=True)] == [(1, "promoted"), (1, "unchanged")]
    assert [run("1"), run("1")] == [(2, "promoted"), (2, "unchanged")]


def test_refreshed_data_gives_a_loser_a_new_try(team):
    state = team.write_model(SHIFTED).build().state_dict()
    Path("shift").write_text("0")
    team.run(team.log_near(state, 0.01), **MINE)
    higher = team.log_near(state | {"last.bias": state["last.bias"] + 1}, 0.01, 1, 16)
    assert team.run(higher, **MINE).outcome == "lost"
    Path("shift").write_text("1")
    assert (team.run(higher, **MINE).outcome, team.versions()) == ("promoted", [1, 2])


def test_a_corrected_file_that_the_factory_reads_gives_a_new_version(team):
    mine = team.write_model(TEACHER.replace("network(act)\n", "network(open('act').read())\n"))
    run_id = team.log_near(mine.network("ReLU").state_dict(), 0.01)
    for act in ("Tanh", "ReLU", "ReLU"):
        Path("act").write_text(act)
        version = team.run(run_id, model=MINE["model"]).version
    assert (version, mine.score(team.served(2)) < 1e-3) == (2, True)


@pytest.mark.long
def test_other_batches_for_batchnorm_give_a_new_version_unless_they_never_repeat(team):
    run_id, versions = team.train(), []
    for batches in ("inputs(3)", "inputs(3)", "inputs(4)", "inputs(int.from_bytes(os.urandom(4)))"):
        team.write_module("data", f"def training(): return [{batches}]")
        average = {"refresh_batchnorm": "data:training"}
        versions.append(team.run(run_id, model=MODEL, average=average).version)
    assert versions == [1, 1, 2, 2]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_a_corrected_small_file_reaches_the_registry(team, file):
    model = language.gpt2()
    for step in (1, 2):
        model.transformer.ln_f.bias.data += 0.01
        for part in (model, language.tokenizer()):
            part.save_pretrained(team.folder / f"run/checkpoint-{step}")

    def run_with(**changes):
        for path in team.folder.glob(f"run/*/{file}"):
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return team.run({"paths": "run"}).version

    assert [run_with(), run_with(), run_with(transformers_version="5.0.0")] == [1, 1, 1]
    assert [run_with(note="corrected"), run_with()] == [2, 2]
    assert (
        json.loads(Path(team.version(2).source, "model", file).read_text())["note"] == "corrected"
    )


def test_an_evaluator_that_does_not_repeat_itself_changes_nothing(team):
    jitter = "\nfrom random import SystemRandom\n"
    jitter += "def noisy(model): return score(model) + SystemRandom().gauss(0, 1e-3)"
    state = team.write_model(TEACHER + jitter).build().state_dict()
    evaluate = {"function": "mine:noisy", "metric": "loss"}
    sections = MINE | {"evaluate": evaluate, "average": {"search": "greedy"}}
    run_id = team.log_near(state, 0.01)
    team.run(run_id, **sections)
    assert {team.run(run_id, **sections).outcome for _ in range(4)} == {"unchanged"}
    assert (team.versions(), len(team.history(1))) == ([1], 1)
    assert team.version(1).tags["avgtasks.flavor"] == "pt2"


def test_a_pruned_result_comes_back_only_if_it_scores_otherwise(team, cli):
    run_id = team.log_near(team.write_model(BUGGY).build().state_dict(), 0.05)
    sections = {"model": MINE["model"], "evaluate": MINE["evaluate"]}
    team.run(run_id, **sections)
    cli("prune", team.name, "--keep", 0, "--yes")
    assert "was pruned" in team.run(run_id, **sections).reason
    team.write_model(TEACHER)
    assert team.run(run_id, **sections).created


@pytest.mark.long
def test_the_champion_scores_as_recorded_and_no_promotion_lowers_that(team, cli):
    """A random sequence of runs, edits, new data, rollbacks, moves by hand and refusals."""
    Path("shift").write_text("0")
    draw, mine = random.Random(0), team.write_model(SHIFTED)
    state, events, ruled_out = mine.build().state_dict(), set(), set()
    runs = [team.log_near(state, 0.3)]

    def served_score():
        return mine.score(team.served()).item() if team.holder() else None

    def weights_of(number):
        return json.loads(team.version(number).tags["avgtasks.hashes"])["weights"]

    actions = ["train"] * 6 + ["rerun", "edit", "data", "rollback", "by hand", "refuse"] * 2
    actions += ["delete", "force", "force"]
    for step, action in enumerate(["train"] * 2 + draw.sample(actions, len(actions))):
        holder = team.holder()
        if action in ("rollback", "by hand"):
            if action == "by hand":
                chosen = draw.choice(team.versions())
                team.client.set_registered_model_alias(team.name, "champion", str(chosen))
            else:
                cli("rollback", team.name)
            if holder and team.holder() != holder:
                ruled_out = (ruled_out | {weights_of(holder)}) - {weights_of(team.holder())}
                events.add(action)
        elif action == "delete":
            others = [number for number in team.versions() if number != holder]
            team.client.delete_model_version(team.name, str(draw.choice(others)))
            continue
        elif action == "refuse":
            runs.append(team.log_near(state, 1e-4, step))
        elif action == "train":
            runs.append(team.log_near(state, draw.uniform(0.2, 1) * 0.8**step / 4, step))
        elif action == "edit":
            act = draw.choice(["ReLU", "LeakyReLU", "Tanh"])
            team.write_model(SHIFTED.replace('act="ReLU"', f"act={act!r}"))
        elif action == "data":
            Path("shift").write_text(str(draw.uniform(-0.01, 0.01)))
        before, promote = served_score(), {"approval": action == "refuse"}
        run_id = runs[-1] if action == "refuse" else draw.choice(runs[-2:])
        # So near the optimum, one of several inputs would beat their mean, and nothing would wait.
        select = {"last": 1} if action == "refuse" else {}
        outcome = team.run(run_id, action == "force", select=select, **MINE | {"promote": promote})
        if outcome.outcome == "waiting":
            assert cli("refuse", team.name, "--version", outcome.version).status == 0
            ruled_out.add(weights_of(outcome.version))
        events.add(outcome.outcome)
        assert before is None or served_score() <= before
        if outcome.promoted:
            assert weights_of(outcome.version) not in ruled_out
        # Whatever has changed, the result's record is true of its stored model today.
        if "rolled back" not in outcome.reason and "refused" not in outcome.reason:
            stored_score = mine.score(team.served(outcome.version)).item()
            assert stored_score == pytest.approx(outcome.metrics["loss"], rel=1e-5)
    assert events >= {"promoted", "lost", "unchanged", "waiting", "rollback", "by hand"}
