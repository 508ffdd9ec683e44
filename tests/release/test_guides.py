"""Runs every command in docs/guides/, and checks that each does the job that its guide promises."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import parse_qs

import pandas as pd
import pytest
import torch
import transformers as hf
import yaml
from peft import PeftModel
from prefect import get_client
from prefect.settings import PREFECT_API_URL, temporary_settings
from support import deployments, language, servers
from support.guides import Guide
from support.series import save
from support.servers import Process, wait_for
from support.team import Team, in_fresh_process
from support.tensors import reference_mean
from torch.distributed import checkpoint as dcp

from avgtasks import load_weights

pytestmark = pytest.mark.filterwarnings("ignore")
FLOWS = Path(__file__).parents[2] / "flows"
PRICES = """
import mlflow, pandas as pd, torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

class Wrapper(mlflow.pyfunc.PythonModel):
    def __init__(self, network):
        self.network = network

    def predict(self, context, model_input, params=None):
        features = torch.tensor(model_input[["rooms", "area"]].to_numpy() / 10).float()
        return pd.DataFrame({"price": 100 * self.network(features)[:, 0].detach().numpy()})

FEATURES = torch.rand(50, 2, generator=torch.Generator().manual_seed(0))
TARGETS = FEATURES.sum(1, keepdim=True)
REQUESTS = pd.DataFrame(10 * FEATURES.double().numpy(), columns=["rooms", "area"])
PRICES = 100 * TARGETS[:, 0].numpy()
"""


def named(team, name):
    """Give a team the model's and the experiment's name that a guide uses."""
    team.client.rename_experiment(team.experiment, name)
    team.name = name
    return team


def test_an_existing_champion(team, cli):
    guide, team = Guide("champion.md", cli), named(team, "prices")
    Path("prices.py").write_text(PRICES)
    program = "import sys; sys.path[:0] = ['.']; from my_model import *; save(build(), {!r})"
    team.adopt(lambda path: in_fresh_process(program.format(path)))
    team.log_near({"weight": torch.ones(1, 2), "bias": torch.zeros(1)}, 0.02, seed=3)

    assert "would become champion" in guide.run("avgtasks run")
    assert team.versions() == [1]
    guide.run("avgtasks run")
    answer = team.answer(pd.DataFrame({"rooms": [3.0], "area": [5.0]}))
    assert answer["price"][0] == pytest.approx(80, abs=3)
    guide.run("avgtasks rollback")
    assert team.holder() == 1
    guide.run("avgtasks promote")
    assert (team.holder(), guide.commands) == (2, [])


@pytest.mark.long
def test_staging_approval_and_production(team, cli):
    guide, team = Guide("staging.md", cli), named(team, "digits")
    shutil.copy(team.folder / "project.py", "my_model.py")
    team.train()
    guide.run("avgtasks run")
    assert (team.holder("staging"), team.holder("production")) == (1, None)

    long_ago = {"versions": [1], "since": "2020-01-01T00:00:00+00:00"}
    team.client.set_registered_model_tag("digits", "avgtasks.holder.staging", json.dumps(long_ago))
    no_server = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    assert guide.commands[1] in guide.run("avgtasks run", no_server)
    assert team.holder("production") is None
    assert team.version(1).description.startswith("Waiting for approval: loss ")
    guide.run("avgtasks approve")
    assert "digits@production is version 1" in guide.run("avgtasks history")
    assert guide.commands == []


def test_following_a_training(remote_team, cli):
    guide, team = Guide("following.md", cli), named(remote_team, "pretraining")
    os.environ["RUN_ID"] = run_id = team.start()
    team.client.log_param(run_id, "output_dir", os.path.abspath("out"))
    for step in range(1, 17):
        save(f"out/step_{step}.safetensors", step)
    team.client.set_terminated(run_id)
    # A safetensors file ends in its values.
    last_value = "struct.unpack('f', open(sys.argv[1], 'rb').read()[-4:])[0]"
    Path("eval.py").write_text(f"import struct, sys; print({last_value})")

    printed = guide.run("avgtasks follow out/")
    query = parse_qs(re.search(r"The curves in MLflow: \S+#/metric\?(\S+)", printed)[1])
    latest = team.client.get_run(run_id).data.metrics
    assert [latest[name] for name in json.loads(*query["plot_metric_keys"])] == [
        16,
        14.5,
        12.5,
        8.5,
    ]
    assert Path("curves.png").stat().st_size
    guide.run("avgtasks average")
    guide.run("avgtasks follow recipe.yaml")
    for step in range(1, 15):
        Path(f"out/step_{step}.safetensors").unlink()
    guide.run("avgtasks run")
    for result in ("annealed", "models:/annealed/1"):
        assert {value.unique().item() for value in load_weights(result).values()} == {12.5}
    assert guide.commands == []


def perturbed(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def weights_in(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.fixture
def language_guide(team, cli):
    """The guide, in a folder with a base and with all that it says you have trained."""
    guide, tokenizer = Guide("language-models.md", cli), language.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"

    def save_model(model, folder):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    save_model(language.gpt2(), "base")
    adapted = language.with_adapter(hf.GPT2LMHeadModel.from_pretrained(os.path.abspath("base")))
    for step in (10, 20, 30):
        model = perturbed(hf.GPT2LMHeadModel.from_pretrained("base"))
        save_model(model, f"out/checkpoint-{step}")
        dcp.save({"model": model.state_dict()}, checkpoint_id=f"sharded/step-{step}")
        save_model(perturbed(adapted), f"lora/checkpoint-{step}")
    shutil.copytree("out/checkpoint-10", "code")
    shutil.copytree("out/checkpoint-20", "german")
    Path("eval.py").write_text(
        "import sys; from safetensors.numpy import load_file\n"
        "print((load_file(sys.argv[1] + '/model.safetensors')['transformer.ln_f.bias'] ** 2).sum())"
    )
    # Its best model is the mean of the adapters, which the guide merges before it runs the recipe.
    Path("my_model.py").write_text(
        "from safetensors.torch import load_file\n"
        "def validate(model):\n"
        "    best, ours = load_file('merged/model.safetensors'), model.state_dict()\n"
        "    return sum((ours[name] - value).square().sum() for name, value in best.items())"
    )
    return guide


def test_fine_tuning_a_language_model(language_guide, team):
    guide, close = language_guide, torch.testing.assert_close
    base, tuned = weights_in("base"), [weights_in(f"out/checkpoint-{n}") for n in (10, 20, 30)]
    guide.run("avgtasks average out/")
    close(weights_in("averaged"), reference_mean(tuned), check_dtype=False)

    guide.run("avgtasks average lora/")
    assert PeftModel.from_pretrained(language.gpt2(), "adapter").peft_config["default"].r == 2
    guide.run("avgtasks average lora/")
    adapted = [PeftModel.from_pretrained(language.gpt2(), path) for path in Path("lora").iterdir()]
    merged = [model.merge_and_unload().state_dict() for model in adapted]
    close(weights_in("merged"), reference_mean(merged), check_dtype=False)
    assert hf.AutoTokenizer.from_pretrained("merged").chat_template

    guide.run("avgtasks average sharded/")
    in_bfloat16 = {name: value.bfloat16() for name, value in reference_mean(tuned[1:]).items()}
    close(weights_in("converted"), in_bfloat16)

    guide.run("avgtasks average code/ --base")
    close(weights_in("halfway"), reference_mean([base, tuned[0]]), check_dtype=False)
    guide.run("avgtasks average code/ german/")
    scores = [each["transformer.ln_f.bias"].norm() for each in (weights_in("best"), *tuned[:2])]
    assert scores[0] < min(scores[1:])
    guide.run("avgtasks average code/ german/")
    changed = {name: value != base[name] for name, value in weights_in("joined").items()}
    shares = [
        changed[f"transformer.h.0.{n}.weight"].float().mean() for n in ("mlp.c_fc", "attn.c_attn")
    ]
    assert shares[0] <= 2 * 0.3 < shares[1]

    guide.run("avgtasks run")
    port = str(servers.free_port())
    serve = guide.take("mlflow models serve").removesuffix("&").replace("5001", port)
    server = servers.Server(serve.split(), "serving")
    server.url, guide.commands[0] = (
        f"http://127.0.0.1:{port}",
        guide.commands[0].replace("5001", port),
    )
    with server:
        assert '"role": "assistant"' in guide.run("curl")
    guide.run("mlflow artifacts download")
    close(weights_in("champion/model"), weights_in("merged"))
    assert hf.AutoTokenizer.from_pretrained("champion/model").chat_template
    assert guide.commands == []


@pytest.fixture
def own_servers(tmp_path, monkeypatch):
    """Servers for one test, since the guide's names for pools and models are not unique."""
    with servers.Mlflow(tmp_path / "mlflow") as tracking, servers.Prefect(tmp_path / "p") as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking.url)
        monkeypatch.setenv("PREFECT_API_URL", server.url)
        with temporary_settings({PREFECT_API_URL: server.url}), get_client(sync_client=True) as api:
            yield Team(tracking.url, tmp_path / "team"), api


def train(rate):
    done = subprocess.run([sys.executable, "train.py", rate], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()[-1]


@pytest.mark.long
def test_schedules_and_gpu_workers(own_servers, cli, tmp_path, monkeypatch):
    (team, prefect), guide = own_servers, Guide("schedules.md", cli)
    monkeypatch.chdir(shutil.copytree(FLOWS, tmp_path / "spirals"))
    shown, whole = map(
        yaml.safe_load, (guide.files["prefect.yaml"], Path("prefect.yaml").read_text())
    )
    assert shown == whole | {"deployments": whole["deployments"][:1]}

    with ExitStack() as workers:
        for name in ("cpu", "gpu"):
            command = guide.take("prefect worker start").split()[:-1]
            own = {"AVGTASKS_CACHE_DIR": f"{tmp_path}/{name}", "PREFECT_WORKER_QUERY_SECONDS": "1"}
            workers.enter_context(Process(command, tmp_path / name, **own))
        os.environ["RUN_ID"] = train("0.1")
        wait_for(lambda: len(prefect.read_work_pools()) == 2, "the pools")

        guide.run("avgtasks deploy nightly.yaml")
        guide.run("avgtasks trigger")
        runs = functools.partial(deployments.runs_of, prefect, "spirals")
        (run,) = wait_for(lambda: [r for r in runs() if r.parameters.get("run_id")], "the trigger")
        assert deployments.finished(prefect, run).is_completed()
        guide.run("avgtasks deploy sweep_soup.yaml")
        guide.run("prefect deployment run")
        for team.name in ("spirals", "spirals-soup"):
            assert team.holder() == 1

        deployments.commit_to_a_repository(Path.cwd())
        guide.run("prefect --no-prompt deploy")
        guide.run("prefect deployment run")
        # A clone's recipe finds the version that the stored one made.
        assert "spirals v1: nothing new" in [
            r.name for r in deployments.runs_of(prefect, "nightly")
        ]
    assert guide.commands == []
