import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

import avgtasks
from avgtasks import InputError, Recipe
from avgtasks.redaction import masked, secrets_in

RANDOM = "q8Zr2LwT5xVb9NmK4sPd7Hc1"


@pytest.mark.parametrize(
    "template",
    [
        "env HF_TOKEN=% python eval.py {path}",
        "env PGPASSWORD='%' DB_PASS=% AWS_SECRET_ACCESS_KEY=% eval {path}",
        "eval {path} --api-key % --token=% --client_secret '%' --apiKey \"%\"",
        "eval {path} --password \\\n  %",
        "eval {path} --model_args pretrained=x,token=%,dtype=float16",
        "env DB_PASSWORD_PROD=% OPENAI_API_KEY_2=% REDIS_PASS=% eval {path}",
        "eval {path} --db postgresql://me@server:%@host/val --opts DB.PASSWORD % SIZE 3",
        "eval {path} -H 'PRIVATE-TOKEN: %' -H 'apikey: %' --cfg '{password: %, size: 3, token: %}'",
        "eval {path} db.password=% --data postgresql://me:%@db/val",
        "eval {path} --data https://%@host/val 's3://KEY:%@bucket' 'https://host/a?sig=%&x=1'",
        "eval {path} -H 'Authorization: Bearer %' -H 'X-Api-Key: %'",
        """eval {path} --config '{"api_key": "%", "size": 3}'""",
        """sh -c 'WANDB_API_KEY=% eval "$1" --token "%"' sh {path}""",
    ],
)
@pytest.mark.parametrize("secret", ["hunter2", "47110815", RANDOM])
def test_a_commands_secrets_are_masked_and_nothing_else(template, secret):
    if "Bearer" in template and len(secret) < 8:
        template = template.replace("Bearer ", "")
    assert masked(template.replace("%", secret)) == template.replace("%", "***")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("eval 'PASSWORD=two words' x", "eval 'PASSWORD=***' x"),
        ("eval --password 'two words' x", "eval --password '***' x"),
        ("eval --password two\\ words x", "eval --password *** x"),
        ("s3://AKIA:12/cret@bucket/val", "s3://AKIA:***@bucket/val"),
        ("mysql://me:p@ss/w:rd@db/val", "mysql://me:***@db/val"),
        ("host=db password=hunter2 dbname=val", "host=db password=*** dbname=val"),
        (f"eval -t hf_{RANDOM} --key {RANDOM}", "eval -t *** --key ***"),
        ("env TOKEN=hunter2 eval -t hunter2", "env TOKEN=*** eval -t ***"),
        ({"db": {"password": 123456, "user": "me"}}, {"db": {"password": "***", "user": "me"}}),
        ({"headers": {"Authorization": "Basic bWU="}}, {"headers": {"Authorization": "***"}}),
        ({"argv": ["--api-key", "abc", "-v"]}, {"argv": ["--api-key", "***", "-v"]}),
        ({"use_auth_token": "hunter2"}, {"use_auth_token": "***"}),
        ({"password": "[x9!kq]"}, {"password": "***"}),
        ({"secret_key": f"/abc/{RANDOM}"}, {"secret_key": "***"}),
        ("postgresql://me:123@db --password 4711", "postgresql://me:***@db --password ***"),
        (
            {"name": "digits", "args": {"password": "digits", "dsn": "me digits"}},
            {"name": "digits", "args": {"password": "***", "dsn": "me ***"}},
        ),
        ("curl --user me:hunter2 -u you:swordfish", "curl --user me:*** -u you:***"),
        (
            {"api_keys": {"judge": "hunter2"}, "token": {"value": "hunter2", "kind": "jwt"}},
            {"api_keys": {"judge": "***"}, "token": {"value": "***", "kind": "jwt"}},
        ),
        ({"accessToken": "abc", "auth": ["me", "pw"]}, {"accessToken": "***", "auth": ["***"] * 2}),
    ],
)
def test_other_ways_to_give_a_secret(given, shown):
    assert masked(given) == shown


@pytest.mark.parametrize(
    "value",
    [
        "eval {path} --max-tokens 4096 --tokenizer gpt2 --key val_loss --token-file /run/token",
        "eval --use-auth-token {path} --eos-token '<|end|>' --pad_token PAD --per-token results",
        "eval {path} --no-auth data --sort-key layer4.2.conv3 --first-pass greedy --token --fast",
        """sh -c 'eval "$1" --api-key "$API_KEY" --token ${HF_TOKEN}' sh {path}""",
        "env GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/account.json eval {path}",
        "eval {path} abfss://box@account.dfs.core.windows.net/a ssh://git@host/repo",
        "eval {path} http://host:8080/models/a@champion zip://a.pt::hf://org/repo@main",
        "eval {path} --task sk-learn-digits-with-a-long-name",
        """sh -c 'eval {path} --api-key "$api_key" --token "${KEY:?}" --auth kerberos'""",
        {"other_token": 50256, "query_token": "query", "token": "<pad>"},
        "eval --model_args pretrained={path},token=True,dtype=float16 --api-key EMPTY",
        "sh -c 'eval --model_args pretrained=$1,token=$HF_TOKEN,dtype=half' sh {path}",
        "eval {path} --s3-key data/imagenet2012validation.tar --metric-key top1AccuracyValidation",
        "docker run --user 1000:1000 eval {path} --credentials /Users/me/.aws/credentials",
        "eval {path} http://localhost:8000?metric=recall@10 db.password='${oc.env:DB_PASSWORD}'",
        {"token": True, "cls_token": "class", "mask_token": "[MASK]", "api_key_env": "MY_KEY"},
        {"input_key": "image", "num_tokens": 100000, "secret_size": 1024, "password": None},
        {"step_format": "token={step}.pt", "author": "me", "bypass": "layer1"},
    ],
)
def test_what_only_sounds_like_a_secret_stays(value):
    assert (list(secrets_in(value)), masked(value)) == ([], value)


def recipe_with(**evaluate):
    sections = {"source": {"runs": ["abc"]}, "register": {"name": "model"}}
    return sections | {"evaluate": {"metric": "loss", **evaluate}}


def test_a_recipe_keeps_its_secret_but_its_json_does_not():
    recipe = Recipe(**recipe_with(function="a:b", args={"password": "hunter2"}))
    assert pickle.loads(pickle.dumps(recipe)).evaluate.args == {"password": "hunter2"}
    assert json.loads(recipe.model_dump_json())["evaluate"]["args"] == {"password": "***"}


@pytest.mark.parametrize(
    "evaluate",
    [
        {"command": f"env TOKEN={RANDOM} eval"},
        {"command": ["eval", "--api-key", RANDOM]},
        {"function": f"https://me:{RANDOM * 3}@host"},
        {"function": "a:b", "args": [{"password": RANDOM}]},
    ],
)
def test_a_faulty_recipe_is_explained_without_its_secret(evaluate):
    Path("recipe.yaml").write_text(json.dumps(recipe_with(**evaluate)))
    with pytest.raises(InputError) as from_file:
        Recipe.from_yaml("recipe.yaml")
    with pytest.raises(pydantic.ValidationError) as from_python:
        Recipe(**recipe_with(**evaluate))
    assert RANDOM[:8] not in f"{from_file.value} {from_python.value}"


def test_a_command_gets_its_secrets_and_cannot_repeat_them(monkeypatch):
    from support.tensors import random_states, save_all

    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    Path("score.py").write_text(
        "import os, sys\n"
        "open('seen', 'w').write(sys.argv[-1])\n"
        "print('.' * 290, sys.argv[-1])\n"
        "sys.exit(f'denied for {sys.argv[-1]} and ' + os.environ['JUDGE_API_KEY'])\n"
    )
    command = f"{shlex.quote(sys.executable)} score.py {{path}} --password"
    options = {"best": 1, "mode": "min"}
    inputs = save_all(random_states())
    with pytest.raises(InputError, match=r"denied for \*\*\* and \*\*\*") as raised:
        avgtasks.average(inputs, "out.pt", evaluate=f"{command} Tr0ub4dor-and-more", **options)
    assert ("Tr0ub" in repr(raised.value), Path("seen").read_text()) == (
        False,
        "Tr0ub4dor-and-more",
    )
    with pytest.raises(InputError, match="in place of a secret"):
        avgtasks.average(inputs, "out.pt", evaluate=f"{command} ***", **options)


@pytest.mark.parametrize(
    "arguments",
    [
        ["init", f"https://me:{RANDOM}@127.0.0.1/run"],
        ["average", "run", "-o", "out.pt", "--evaluate", "eval", "--api-key", RANDOM],
    ],
)
def test_a_mistake_on_the_command_line_shows_no_secret_and_no_traceback(arguments):
    command = [sys.executable, "-m", "avgtasks", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert not [word for word in (RANDOM, "Traceback") if word in done.stdout + done.stderr]
