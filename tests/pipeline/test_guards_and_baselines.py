"""A search keeps to the guards, and the gate compares with the best input and the base."""

import re

import pytest
import torch

from avgtasks import InputError

LINE = """
def build():
    return nn.Linear(1, 1)

def score(model):
    w, b = model.weight.item(), model.bias.item()
    open(__file__ + ".calls", "a").write(".")
    return {"loss": (w - 3) ** 2, "forgetting": w**2 + b}

def held_out(model):
    return {"error": 0.0, "loss": score(model)["loss"]}
"""
SECTIONS = {
    "model": {"factory": "mine:build"},
    "evaluate": {"function": "mine:score", "metric": "loss"},
    "promote": {"guards": {"forgetting": {"max_rise": 0.1}}},
}


def line(weight, bias=0.0):
    return {"weight": torch.tensor([[weight]]), "bias": torch.tensor([bias])}


def run_of(team, *states):
    run_id = team.start()
    for epoch, state in enumerate(states):
        team.log_epoch(run_id, epoch, state, score=0)
    team.client.set_terminated(run_id)
    return run_id


@pytest.fixture(autouse=True)
def module(team):
    team.write_model(LINE)
    torch.save(line(0.0), team.folder / "base.pt")


@pytest.mark.long
def test_a_search_finds_the_merge_that_the_gate_accepts(team):
    assert team.run(run_of(team, line(1.1, 4.0), line(1.1, 4.1)), **SECTIONS).promoted
    tuned = run_of(team, line(2.9), line(3.1))
    outcome = team.run(tuned, average={"base": "base.pt", "search": "auto"}, **SECTIONS)
    assert outcome.promoted, outcome.reason
    assert "each of its inputs alone breaks a guard" in outcome.reason
    assert outcome.metrics["loss"] < 1
    assert outcome.metrics["forgetting"] <= outcome.metrics["holder/forgetting"] + 0.1
    assert outcome.metrics["base/loss"] == 9
    report = team.version(2).description
    assert re.search("checkpoints +loss +forgetting", report)
    assert "(breaks a guard)" in report

    # With a looser guard, the same checkpoints are searched again.
    looser = SECTIONS | {"promote": {"guards": {"forgetting": {"max_rise": 9}}}}
    outcome = team.run(tuned, average={"base": "base.pt", "search": "auto"}, **looser)
    assert (outcome.version, outcome.metrics["loss"]) == (3, pytest.approx(0, abs=1e-9))


def test_the_best_input_is_the_best_that_passes_and_never_simply_the_last(team):
    outcome = team.run(run_of(team, line(2.5), line(0.5)), **SECTIONS)
    assert (outcome.promoted, outcome.metrics["best_input/loss"]) == (False, 0.25)
    assert "best input (epoch_0)" in outcome.summary

    assert team.run(run_of(team, line(1.0, 4.0), line(1.0, 4.2)), **SECTIONS).promoted
    outcome = team.run(run_of(team, line(3.0), line(1.5), line(0.0)), **SECTIONS)
    assert (outcome.promoted, outcome.metrics["best_input/loss"]) == (True, 2.25)


def test_a_merge_must_beat_its_base(team):
    torch.save(line(2.8), team.folder / "base.pt")
    merge = {"base": "base.pt", "scale": 0.5}
    outcome = team.run(run_of(team, line(1.0), line(1.2)), average=merge, **SECTIONS)
    assert not outcome.promoted
    assert "does not beat its base's 0.04" in outcome.reason


@pytest.mark.parametrize(
    "promote",
    [
        {"function": "mine:held_out", "guards": {"forgetting": {"max_rise": 1}}},
        {"guards": {"forgeting": {"max_rise": 1}}},
    ],
)
def test_a_metric_that_the_gate_will_not_get_is_an_error_before_the_search(team, promote):
    run_id = run_of(team, line(1.0), line(2.0), line(4.0))
    with pytest.raises(InputError, match="returned no forget"):
        team.run(run_id, average={"search": "auto"}, **SECTIONS | {"promote": promote})
    assert (team.folder / "mine.py.calls").read_text() == "."
