"""The public surface may grow, but a line of surface.txt never changes."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import get_args

from pydantic import BaseModel
from support.tensors import random_states, save_all

import avgtasks
from avgtasks import blocks, compat, flows, records, tasks
from avgtasks.cli.parser import build_parser

PINNED = Path(__file__).with_name("surface.txt")


def python_names():
    for module in (avgtasks, blocks, compat, flows, tasks):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            if not isinstance(value := getattr(module, name), type):
                yield from parameters(f"{module.__name__}.{name}", getattr(value, "fn", value))
    yield from parameters("avgtasks.Recipe.from_yaml", avgtasks.Recipe.from_yaml)
    # Stored deployments name this flow, and call it with these parameters.
    yield f"avgtasks.flows.gpu_job: {flows.gpu_job.name}"
    yield from parameters("avgtasks.flows.gpu_job", flows.gpu_job.fn)


def parameters(name, function):
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if own.kind == own.KEYWORD_ONLY else f"argument {place}"
        yield f"{name} {where}: {own.replace(annotation=own.empty)}"


def flags():
    yield from (f"avgtasks {action.option_strings[-1]}" for action in build_parser()._actions[1:-1])
    (commands,) = build_parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        for action in parser._actions:
            typed = "/".join(action.option_strings) or action.metavar
            if action.dest != "help":
                default = "required" if action.required else action.default
                yield f"avgtasks {name} {typed}: {default}"
            yield from (f"avgtasks {name} {typed} {choice}" for choice in action.choices or ())


def keys(model, prefix):
    for name, field in model.model_fields.items():
        key = f"{prefix}{field.alias or name}"
        kinds = [field.annotation, *get_args(field.annotation)]
        if sections := [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]:
            yield from keys(sections[0], f"{key}.")
        else:
            yield f"{key}: {'required' if field.is_required() else field.default}"


def documented_fields():
    for record, names in {
        records.Averaged: "output inputs notices skipped evidence",
        records.Selection: "checkpoints skipped notices waiting evidence",
        records.Ref: "uri run_id step metric weight digest",
        records.Average: "uri selection",
        records.Evaluation: "average best_input holder holder_version",
        records.Version: "name version created run_id",
        records.Verdict: "promoted reason needs",
        records.Outcome: "name version created promoted reason run_id metrics outcome alias "
        "holds_alias",
    }.items():
        present = {field.name for field in dataclasses.fields(record)}
        yield from (f"{record.__name__}.{name}" for name in names.split() if name in present)


def json_fields(prefix, value):
    if isinstance(value, list) and value:
        yield from json_fields(f"{prefix}[]", value[0])
    elif isinstance(value, dict) and not prefix.endswith("dtypes"):
        for key, item in value.items():
            yield from json_fields(f"{prefix}.{key}", item)
    else:
        yield prefix


def test_the_public_surface_is_the_pinned_one(team, cli):
    recipe, files = team.recipe(team.train(3), select={"last": 2}), save_all(random_states())
    lines = {*python_names(), *flags(), *documented_fields()}
    lines |= {*keys(avgtasks.Recipe, "recipe "), *keys(blocks.MlflowConnection, "block ")}
    for command in (
        ["average", *files, "-o", "o.pt", "--last", 2],
        ["inspect", *files],
        ["plan", recipe],
        ["run", recipe, "--dry-run"],
        ["run", recipe],
        ["history", team.name],
        ["prune", team.name, "--keep", 1],
    ):
        lines |= set(json_fields(f"{command[0]} --json ", json.loads(cli(*command, "--json").out)))
    Path("surface.txt").write_text("\n".join(sorted(lines)) + "\n")
    assert lines == set(PINNED.read_text().splitlines()), f"today's is in {Path.cwd()}/surface.txt"
