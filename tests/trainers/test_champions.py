"""Champions that real tools made, challenged by the averages of real trainers."""

import json
import shutil
import urllib.request

import lightning
import mlflow
import numpy as np
import pytest
import torch
import transformers as hf
from support import language, project, trainers
from support.servers import BIN, Server, free_port
from support.team import EVALUATE, GATED, in_fresh_process
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")
BEST_3 = {"best": 3, "metric": "val_loss", "mode": "min"}
PACKAGING = """
import mlflow, pandas as pd

REQUEST = pd.DataFrame(inputs().double().numpy() * 10 + 50, columns=list("cafbed"))

class Wrapper(mlflow.pyfunc.PythonModel):
    def __init__(self, network):
        self.network = network

    def predict(self, context, model_input, params=None):
        with torch.no_grad():
            outputs = self.network(torch.tensor((model_input.to_numpy() - 50) / 10).float())
        return pd.DataFrame(outputs.double().numpy(), columns=["price", "risk"])

def save(model, path):
    import project
    mlflow.pyfunc.save_model(
        path,
        python_model=Wrapper(model),
        code_paths=[__file__, project.__file__],
        input_example=REQUEST[:2],
        pip_requirements=["torch"],
    )

def score(served):
    return errors(lambda _: torch.tensor(served.predict(REQUEST).to_numpy()), 1).mean()
"""


def ask_a_new_server(team, folder, records):
    port = free_port()
    command = [BIN / "mlflow", "models", "serve", "-m", f"models:/{team.name}@champion"]
    options = ["--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    server = Server([*command, *options], folder)
    server.url = f"http://127.0.0.1:{port}"
    body = json.dumps({"dataframe_records": records}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/invocations", body, headers)
    with server, urllib.request.urlopen(request) as reply:
        return json.load(reply)["predictions"]


@pytest.mark.long
def test_a_wrapped_champions_client_gets_a_better_answer_in_the_same_form(team, tmp_path):
    team.write_module("packaging_code", PACKAGING)
    program = f"import sys; sys.path[:0] = [{str(team.folder)!r}]; from packaging_code import *"
    team.adopt(lambda path: in_fresh_process(f"{program}; save(build(seed=1), {path!r})"))
    x = project.inputs(7)[:50]
    # The client names its columns in an order of its own.
    rows = (x.double() * 10 + 50).tolist()
    records = [dict(sorted(zip("cafbed", row, strict=True))) for row in rows]
    before = ask_a_new_server(team, tmp_path / "before", records)

    register = {"name": team.name, "package": "packaging_code:save"}
    sections = GATED | {"register": register, "promote": {"served": "packaging_code:score"}}
    run_id = trainers.lightning_logger(team, "all")
    outcome = team.run_flow(run_id, select=BEST_3, average={"search": "greedy"}, **sections)
    assert outcome.outcome == "promoted"
    after = ask_a_new_server(team, tmp_path / "after", records)

    def error(answers):
        assert [list(answer) for answer in answers] == [["price", "risk"]] * len(x)
        values = [list(answer.values()) for answer in answers]
        return np.square(values - project.build()(x).detach().numpy()).mean()

    assert error(after) < error(before) / 2


class Forwarding(trainers.Lit):
    def forward(self, x):
        return self.net(x)


def test_a_champion_from_autolog_is_challenged_with_no_set_up(team):
    mlflow.pytorch.autolog(registered_model_name=team.name, checkpoint=False)
    try:
        with mlflow.start_run(experiment_id=team.experiment):
            trainer = lightning.Trainer(max_steps=1, logger=False, **trainers.SILENT)
            trainer.fit(Forwarding(), DataLoader(project.inputs(10), 50))
    finally:
        mlflow.pytorch.autolog(disable=True)
    team.client.set_registered_model_alias(team.name, "champion", "1")
    outcome = team.run(team.train(), **GATED)
    assert outcome.outcome == "promoted", outcome.reason


def classifier(noise, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 21}
    model = hf.BertForSequenceClassification(hf.BertConfig(num_hidden_layers=1, **sizes, **config))
    model.classifier.bias.data += noise
    return model.eval()


NAMED = {"id2label": {0: "ham", 1: "spam"}}


@pytest.mark.parametrize(
    ("config", "options", "difference"),
    [
        (NAMED | {"use_cache": False}, {}, None),
        (NAMED, {"model_config": {"top_k": 2}}, "model_config: from {'top_k': 2} to none"),
        ({"id2label": {0: "spam", 1: "ham"}}, {}, "labels: from spam, ham to ham, spam"),
        (NAMED | {"hidden_act": "tanh", "layer_norm_eps": 1.0}, {}, "gives other outputs"),
    ],
)
def test_a_transformers_champion(team, cli, config, options, difference):
    tokenizer = language.tokenizer()
    pipeline = hf.pipeline("text-classification", classifier(1, **config), tokenizer=tokenizer)
    team.adopt(
        lambda path: mlflow.transformers.save_model(pipeline, path, pip_requirements=[], **options)
    )
    for step, noise in enumerate((0.1, -0.1)):
        for part in (classifier(noise, **NAMED), tokenizer):
            part.save_pretrained(team.folder / f"run/checkpoint-{step}")
    team.write_module(
        "text", "def score(m): return m(torch.arange(8)[None]).logits.square().mean()"
    )
    evaluate = EVALUATE | {"function": "text:score"}
    outcome = team.run({"paths": "run"}, evaluate=evaluate, promote={})
    assert outcome.outcome == ("blocked" if difference else "promoted"), outcome.reason
    assert (difference or "beats version 1") in outcome.reason

    shutil.rmtree(team.folder / "run")
    team.client.set_registered_model_alias(team.name, "production", "1")
    done = cli("promote", team.folder / "recipe.yaml", "--version", 2, "--alias", "production")
    assert (done.status, team.holder("production")) == ((3, 1) if difference else (0, 2))
