"""`avgtasks follow` beside a Hugging Face Trainer that keeps two checkpoints."""

import copy
import os
import sys
from pathlib import Path

import mlflow
import pytest
from support import language
from support.servers import BIN, Process, wait_for
from support.tensors import assert_same, reference_mean
from transformers import GPT2LMHeadModel, TrainerCallback

import avgtasks

# The mean of one tensor, read without torch.
EVALUATOR = """
import array, json, sys
data = open(sys.argv[1] + "/model.safetensors", "rb").read()
size = int.from_bytes(data[:8], "little")
start, end = json.loads(data[8 : 8 + size])["transformer.wte.weight"]["data_offsets"]
values = array.array("f", data[8 + size + start : 8 + size + end])
print(json.dumps({"loss": sum(values) / len(values)}))
"""
STEPS = range(4, 44, 4)


class Following(TrainerCallback):
    """Keeps its own copy of each save, and kills the follower once."""

    def __init__(self, folder):
        self.states, self.folder, self.follower = {}, folder, None

    def on_save(self, args, state, control, model, **_):
        self.states[state.global_step] = copy.deepcopy(model.state_dict())
        if self.follower is None:
            self.command = [BIN / "avgtasks", "follow", "trained", "--keep", "kept", "--json"]
            self.command += ["--windows", "4,8", "--run", mlflow.active_run().info.run_id]
            self.command += ["--evaluate", f"{sys.executable} -S score.py {{path}}"]
            self.command += ["--metric", "loss", "--plot", "curves.png"]
            self.follower = Process(self.command, self.folder).start()
        if state.global_step == 20:
            self.follower.stop()
        elif state.global_step == 24:
            self.follower.start()
        if state.global_step != 20:  # a real training is slower than a copy
            wait_for(Path(f"kept/step_{state.global_step}").exists, "the copy")


def test_it_follows_through_a_kill_and_ends_with_the_run(team, tmp_path):
    Path("score.py").write_text(EVALUATOR)
    following = Following(tmp_path)
    try:
        options = {"max_steps": STEPS[-1], "save_total_limit": 2}
        run_id = language.train(team, "on_disk", callbacks=[following], **options)
        assert following.follower.child.wait(120) == 0, following.follower.log.read_text()
    finally:
        following.follower.stop()

    states = [following.states[step] for step in STEPS]
    assert sorted(os.listdir("trained")) == ["checkpoint-36", "checkpoint-40"]
    assert len(list(Path("kept").glob("step_*"))) == 8
    assert not list(Path("kept").rglob("optimizer.pt"))
    avgtasks.average("kept", "out")
    assert_same(GPT2LMHeadModel.from_pretrained("out").state_dict(), reference_mean(states[-8:]))

    for window in (1, 4, 8):
        history = team.client.get_metric_history(run_id, f"avgtasks/last_{window}/loss")
        scores = {point.step: point.value for point in history}
        assert len(scores) == len(history)
        mean = reference_mean(states[-window:])["transformer.wte.weight"].double().mean()
        assert scores[STEPS[-1]] == pytest.approx(mean.item(), abs=1e-7)
    assert team.client.get_run(run_id).info.status == "FINISHED"
    assert (team.versions(), Path("curves.png").exists()) == ([], True)
