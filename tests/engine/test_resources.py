import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from support.tensors import load, random_states, save_all

PEAK = "print(next(l.split()[1] for l in open('/proc/self/status') if 'VmHWM' in l))"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_tensor_is_never_held_whole(suffix):
    for number in range(2):
        save_all(
            [{"w": torch.full((120_000_000,), number, dtype=torch.float16)}], f"{number}{suffix}"
        )
    ours = python(f"import avgtasks; avgtasks.average('[01]{suffix}', 'out{suffix}'); {PEAK}")
    assert int(ours.stdout) / 1024 < 100
    assert load(f"out{suffix}")["w"].aminmax() == (0.5, 0.5)
    for name in (0, 1, "out"):
        os.remove(f"{name}{suffix}")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("target", ["torch.ones(6000, 10_000)", "torch.ones(10_000, 6000).t()"])
def test_filling_a_tensor_takes_no_copy_of_it(target):
    (path,) = save_all([{"w": torch.full((6000, 10_000), 3, dtype=torch.float16)}])
    done = python(
        "import pathlib, torch\n"
        "from avgtasks.engine import loop, states\n"
        "from avgtasks.formats.opening import open_checkpoint\n"
        "from avgtasks.storage.disk import open_local\n"
        f"target = {target}\n"
        f"{PEAK}\n"
        f"plan = states.plan_one(open_checkpoint(open_local(pathlib.Path('{path}'))))\n"
        "states.skeleton(plan)\n"
        "states.fill_into(plan, [('w', target)], loop.Pass(threads=2))\n"
        f"{PEAK}\n"
        "assert target.aminmax() == (3, 3)"
    )
    assert done.returncode == 0, done.stderr
    before, after = map(int, done.stdout.split())
    assert (after - before) / 1024 < 50  # the file's copy would take 114 MiB
    path.unlink()


def test_far_more_files_than_may_be_open():
    import json

    for step in range(20):
        os.mkdir(folder := f"checkpoint-{step}")
        homes = {f"w{n}": f"model-{n + 1:05}-of-00015.safetensors" for n in range(15)}
        for key, name in homes.items():
            save_file({key: torch.full((2,), float(step))}, f"{folder}/{name}")
        with open(f"{folder}/model.safetensors.index.json", "w") as index:
            json.dump({"weight_map": homes}, index)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    assert python(f"{limit}; import avgtasks; avgtasks.average('.', 'out.pt')").stderr == ""
    assert load("out.pt")["w14"].tolist() == [9.5, 9.5]


def test_a_disk_that_fills_up_leaves_no_output():
    save_all(random_states(2, shapes={"w": (500, 500)}))
    before = set(os.listdir())
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    command = "from avgtasks.cli import main; exit(main(['average', '.', '-o', 'out.pt']))"
    done = python(f"import sys; sys.dont_write_bytecode = True; {limit}; {command}")
    assert done.returncode == 1
    assert done.stderr.startswith("avgtasks: out.pt was not written")
    assert set(os.listdir()) == before
