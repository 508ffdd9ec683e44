"""`source.paths`: alone, and beside the runs that have the scores."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from support.disks import age, logged, save, scores, steps, train
from support.team import EVALUATE, MODEL, noisy
from support.tensors import save_all

import avgtasks
from avgtasks import InputError, Recipe, tasks
from avgtasks.errors import ChangedError
from avgtasks.pipeline import identity
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Selection, from_one_training

RANKED = {"metric": "val_loss", "mode": "min"}
LOGGED = "{params.output_dir}"


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


def test_a_folder_a_glob_files_and_uris_give_the_same(team, disk, monkeypatch):
    save(disk / "ck", [8, 9, 10])
    monkeypatch.setenv("HOME", str(disk))
    os.chdir("/")
    files = [f"{disk}/ck/epoch_{step}.pt" for step in (10, 8, 9)]
    for paths in (
        f"{disk}/ck",
        "../disk/ck",
        "~/ck/",
        "../disk/**/*.pt",
        f"file://{disk}/c?/*",
        files,
    ):
        selection = team.select({"paths": paths}, last=2)
        assert [Path(ref.uri).resolve() for ref in selection.checkpoints] == [
            disk / "ck/epoch_9.pt",
            disk / "ck/epoch_10.pt",
        ]
        assert from_one_training(selection.checkpoints)


def test_a_relative_path_survives_travel_and_an_odd_folder(tmp_path):
    (home := tmp_path / "a {b} [c]*").mkdir()
    save(home / "ck", range(2))
    save(tmp_path / "a {b} c!" / "ck", range(5))
    (home / "r.yaml").write_text("source:\n  paths: c*\nregister: {name: m}")
    sent = Recipe.from_yaml(home / "r.yaml").model_dump(mode="json", exclude_defaults=True)
    assert steps(tasks.discover.fn(Recipe.model_validate(sent | {"code": None}))) == [0, 1]


def test_numbers_follow_the_files_as_typed(team, disk):
    save(disk, range(2))
    source = {"paths": [f"{disk}/epoch_1.pt", f"{disk}/epoch_0.pt"]}
    recipe = Recipe.from_yaml(team.recipe(source, average={"weights": [3, 1]}))
    assert [(r.step, r.weight) for r in tasks.discover.fn(recipe).checkpoints] == [
        (0, 0.25),
        (1, 0.75),
    ]


@pytest.mark.parametrize("name", ["~", "~root"])
def test_a_runs_name_is_never_the_home_folder_but_a_param_may_be(team, disk, monkeypatch, name):
    monkeypatch.setenv("HOME", str(disk))
    save(disk, range(5, 8))
    run_id = train(team, team.folder / name, range(2), run_name=name)
    team.client.log_param(run_id, "home", "~")
    assert steps(team.select({"runs": [run_id], "paths": "{run_name}"})) == [0, 1]
    assert steps(team.select({"runs": [run_id], "paths": "{params.home}"})) == [5, 6, 7]


@pytest.mark.parametrize("name", ["lr[1]", "a*", "w?y {x} 100%25"])
def test_a_value_is_never_a_glob(team, disk, name):
    for decoy in ("lr1", "ab", "why {x} 100%"):
        save(disk / decoy, range(5, 8))
    run_id = train(team, disk / name, range(2), tags={"a.b/c": name}, run_name=name)
    for path in (
        LOGGED,
        f"{LOGGED}/*.pt",
        f"{disk}/{{tags.a.b/c}}",
        f"file://{disk}/{{run_name}}/e*",
    ):
        assert steps(team.select({"runs": run_id, "paths": path})) == [0, 1], path
    shutil.rmtree(disk / name)
    with pytest.raises(InputError, match="does not exist.*source.paths"):
        team.select({"runs": run_id, "paths": LOGGED})


def test_a_value_may_be_a_uri_or_relative_but_not_blank(team):
    folder = team.folder / "out put"
    for value in (folder.as_uri(), "out put", "./out put/"):
        run_id = train(team, folder, range(2), logged=value)
        selection = team.select({"runs": run_id, "paths": LOGGED}, **RANKED)
        assert scores(selection) == logged(team, run_id, range(2))
    with pytest.raises(InputError, match=r"\{params.output_dir\} is empty"):
        team.select({"runs": train(team, folder, [], logged=""), "paths": f"{LOGGED}/"})
    with pytest.raises(InputError, match="Did you mean 'params.output_dir'"):
        team.select({"runs": run_id, "paths": "{params.outputdir}"})


def test_what_a_source_cannot_mean_is_refused(team, disk):
    for source, message in (
        ({"paths": "/a/{run_id}"}, "needs a run"),
        ({"paths": "/a/{output_dir}", "runs": "1"}, "no placeholder.*params.output_dir"),
        ({"paths": "/a", "models": "models:/a/1"}, "neither paths nor resumed"),
        ({"paths": []}, "or paths"),
    ):
        with pytest.raises(ValidationError, match=message):
            Recipe(source=source, register={"name": "m"})
    runs = [train(team, disk, range(2), seed) for seed in range(2)]
    with pytest.raises(InputError, match="source.runs.*select.rescore"):
        team.select({"paths": str(disk)}, best=2, **RANKED)
    for path in (str(disk), LOGGED):
        with pytest.raises(InputError, match="whose files they are is unknown"):
            team.select({"paths": path, "runs": runs})


def test_a_schedule_and_a_trigger_follow_each_new_run(team, disk):
    first = train(team, disk / "a")
    source = {"paths": LOGGED, "step_format": "epoch_{step}.pt", "pattern": "*.pt"}
    recipe = Recipe.from_yaml(team.recipe(source | {"experiment": team.name}, select=RANKED))
    assert scores(tasks.discover.fn(recipe)) == logged(team, first, range(4))
    second = train(team, disk / "b", [], finish=False)
    assert "b does not exist" in tasks.discover.fn(recipe).waiting
    third = train(team, disk / "c", range(3), seed=1)
    assert scores(tasks.discover.fn(recipe)) == logged(team, third, range(3))
    triggered = recipe._for_run(first)
    assert triggered.source.step_format == source["step_format"]
    assert scores(tasks.discover.fn(triggered)) == logged(team, first, range(4))
    team.client.set_terminated(second)
    with pytest.raises(InputError, match="b does not exist"):
        tasks.discover.fn(recipe._for_run(second))


@pytest.mark.parametrize("templated", [True, False])
def test_a_reused_folder_gives_each_run_only_its_own_files(team, disk, templated):
    path = LOGGED if templated else str(disk)
    old = train(team, disk, range(6))
    new = train(team, disk, range(3), seed=1, finish=False)
    selection = team.select({"runs": new, "paths": path}, **RANKED)
    assert scores(selection) == logged(team, new, range(3))
    assert old in " ".join(selection.notices)
    assert steps(team.select({"runs": old, "paths": path})) == [3, 4, 5]
    team.client.delete_run(old)
    assert steps(team.select({"runs": new, "paths": path}, last=2)) == [1, 2]


def test_files_from_before_their_run_are_mentioned(team, disk):
    run_id = train(team, disk)
    age(disk)
    selection = team.select({"runs": run_id, "paths": str(disk)}, **RANKED)
    assert scores(selection) == logged(team, run_id, range(4))
    assert f"Written before run {run_id}" in " ".join(selection.notices)


def test_folders_without_a_run_are_trainings_and_seeds_are_not(team, disk):
    for seed in range(2):
        save(disk / f"seed_{seed}", range(3), seed)
    for paths in (str(disk), f"{disk}/seed_*"):
        soup = team.select({"paths": paths}, per_run=1)
        assert steps(soup) == [2, 2]
        assert not from_one_training(soup.checkpoints)
    save(disk / "flat", range(2), name="seed_{}.pt")
    save(disk / "late", range(2), name="epoch_3_seed_{}.pt")
    save(disk / "hydra", range(2), name="{}/model.pt")
    for folder in ("flat", "late", "hydra"):
        assert not from_one_training(team.select({"paths": f"{disk}/{folder}"}).checkpoints)


def test_rescoring_ranks_within_each_folder(team, disk, cli):
    losses = [save(disk / f"seed_{seed}", range(3), seed) for seed in range(2)]
    select = {"per_run": 1, "rescore": True}
    recipe = team.recipe({"paths": str(disk)}, select=select, model=MODEL, evaluate=EVALUATE)
    plan = json.loads(cli("plan", recipe, "--json").out)["checkpoints"]
    assert [each["metric"] for each in plan] == pytest.approx([min(own.values()) for own in losses])


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def blank_end(path):
    data = path.read_bytes()
    path.write_bytes(data[:-200] + bytes(200))


def blank(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
@pytest.mark.parametrize("spoil", [cut_short, blank_end, blank])
def test_a_file_that_is_being_written_waits_and_a_dead_one_is_an_error(team, disk, suffix, spoil):
    save(disk, range(3), name=f"epoch_{{}}.{suffix}")
    source = {"paths": str(disk)}
    assert steps(team.select(source, last=2)) == [1, 2]
    spoil(disk / f"epoch_2.{suffix}")
    assert steps(team.select(source, last=2)) == [0, 1]
    assert team.select(source, last=3).waiting.startswith("Nothing yet")
    assert team.select({"paths": sorted(map(str, disk.iterdir()))}).waiting
    age(disk)
    with pytest.raises(InputError, match=f"epoch_2.{suffix} is damaged"):
        team.select(source, last=2)


def test_a_trainers_folder_waits_until_it_is_complete(team, disk):
    files = ["config.json", "model.safetensors", "trainer_state.json"]
    for step in (10, 20, 30):
        save(disk / f"checkpoint-{step}", [step], name="model.safetensors")
        for name in files[::2]:
            (disk / f"checkpoint-{step}" / name).write_text("{}")
    source, whole = {"paths": str(disk)}, shutil.move(disk / "checkpoint-30", "whole")
    for present in ([], files[:1], files[1:2], files[:2]):
        shutil.rmtree(disk / "checkpoint-30", ignore_errors=True)
        (disk / "checkpoint-30").mkdir()
        for name in present:
            shutil.copy(Path(whole, name), disk / "checkpoint-30")
        assert steps(team.select(source, last=2)) == [10, 20], present
        assert "checkpoint-30" in team.select(source, last=3).waiting
    shutil.copy(Path(whole, files[2]), disk / "checkpoint-30")
    assert steps(team.select(source, last=2)) == [20, 30]


def test_a_large_file_is_known_on_another_mount_but_never_after_an_overwrite(team, disk):
    def marks(folder):
        recipe = Recipe.from_yaml(team.recipe({"paths": str(folder)}))
        refs = tasks.discover.fn(recipe).checkpoints
        return set(identity.cache_keys_of_files(AverageConfig.of(recipe), Selection(tuple(refs))))

    for suffix in ("pt", "safetensors"):
        states = [{"w": torch.full((400_000,), step + 1.0)} for step in range(2)]
        _, path = save_all(states, f"{disk}/{suffix}/epoch_{{}}.{suffix}")
        before, status = marks(path.parent), path.stat()
        (same_files := disk / f"link-{suffix}").symlink_to(path.parent)
        assert marks(same_files) & before
        # Only checksums vouch for a file with another change time.
        copy = shutil.copytree(path.parent, disk / f"copy-{suffix}")
        assert bool(marks(copy) & before) == (suffix == "pt")
        with path.open("r+b") as file:
            file.seek(status.st_size // 3)
            file.write(b"\1")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert not marks(path.parent) & before


def test_nothing_is_new_on_another_mount_and_deleted_files_do_no_harm(team, disk, monkeypatch):
    save(disk / "a", range(3), name="epoch_{}.safetensors")
    assert team.run({"paths": f"{disk}/a"}, select={"last": 2}).created
    shutil.copytree(disk / "a", disk / "b")
    shutil.rmtree(disk / "a")
    (disk / "b/epoch_0.safetensors").unlink()
    monkeypatch.setenv("AVGTASKS_CACHE_DIR", str(disk / "other cache"))
    again = team.run({"paths": f"{disk}/b"}, select={"last": 2})
    assert (again.version, again.reason[:11]) == (1, "Nothing new")
    status = (path := disk / "b/epoch_2.safetensors").stat()
    save(disk / "b", [2], seed=1, name="epoch_{}.safetensors")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert team.run({"paths": f"{disk}/b"}, select={"last": 2}).version == 2


def test_a_worker_with_another_mount_accepts_the_same_files_only(team, disk):
    save(disk, range(2))
    recipe = Recipe.from_yaml(team.recipe({"paths": str(disk)}))
    selection = tasks.discover.fn(recipe)
    shutil.copytree(shutil.move(disk, "unmounted"), disk)
    os.environ["AVGTASKS_CACHE_DIR"] += "-of-the-worker"
    assert all(ref.digest for ref in tasks.fetch.fn(recipe, selection).checkpoints)
    save(disk, [1], seed=1)
    with pytest.raises(ChangedError):
        tasks.fetch.fn(recipe, selection)


def planned(cli, *arguments):
    """The recipe that `init` prints, and its plan from another folder."""
    status, text, err = cli("init", *arguments)
    assert status == 0, err
    (recipe := Path("far/away/recipe.yaml").absolute()).parent.mkdir(parents=True, exist_ok=True)
    recipe.write_text(text)
    here = Path.cwd()
    os.chdir("far")
    plan = json.loads(cli("plan", recipe, "--json").out)
    os.chdir(here)
    return text, plan["checkpoints"]


def test_init_finds_the_folder_or_asks_for_it(team, cli):
    run_id = train(team, "logged")
    text, chosen = planned(cli, run_id)
    losses = team.states[run_id]
    assert LOGGED in text
    assert [each["step"] for each in chosen] == sorted(sorted(losses, key=losses.get)[:4])

    run_id = train(team, "x {1} 😀/trial", logged="/gone", run_name="not-logged")
    status, _, err = cli("init", run_id)
    assert (status, "--paths" in err, "/gone" in err) == (2, True, True)
    assert planned(cli, run_id, "--paths", "x {1} 😀/trial")[1][0]["run_id"] == run_id
    shutil.move("x {1} 😀/trial", run_id)
    assert "/{run_id}" in planned(cli, run_id, "--paths", run_id)[0]


def test_init_and_plan_of_a_path_need_no_mlflow(cli):
    save("ck", range(5))
    for paths in (["ck"], ["ck/*.pt"], sorted(Path("ck").iterdir())):
        assert [each["step"] for each in planned(cli, *paths)[1]] == [1, 2, 3, 4]
    assert sorted(os.listdir()) == ["cache", "ck", "far"]
    assert cli("init", "./nowhere").status == 2


def test_runs_and_versions_are_inputs_of_average(team):
    run_id, other = team.train(11), team.train(2, seed=1)

    def inputs(*uris, **options):
        result = avgtasks.average(uris, None, dry_run=True, **options)
        return [each.path for each in result.inputs]

    newest = [f"runs:/{run_id}/checkpoints/epoch_{epoch}.pt" for epoch in (9, 10)]
    for uri in ("", "/checkpoints", "/*/epoch_*.pt", "/**/*.pt"):
        assert inputs(f"runs:/{run_id}{uri}", last=2) == newest
    soup = [f"runs:/{each}/checkpoints/epoch_1.pt" for each in (run_id, other)]
    assert sorted(inputs(*soup)) == sorted(soup)

    team.client.create_registered_model(name := f"avg-2-{team.name}")
    for seed in range(3):
        (path,) = save_all([noisy(0.1, seed)], f"v{seed}/model.pt")
        team.client.create_model_version(name, str(path.parent.absolute()))
    versions = [f"models:/{name}/{number}" for number in (3, 1, 2)]
    assert [uri.split("/")[2] for uri in inputs(*versions, last=2)] == ["2", "3"]
