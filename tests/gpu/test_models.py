"""Load, score, search, refresh and export on each device. These need no MLflow or pydantic.

They run on the CPU too, so that they stay in working order between runs on a GPU.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import project

from avgtasks.engine.lora import plan_average
from avgtasks.engine.states import as_checkpoint
from avgtasks.errors import OutOfMemoryError
from avgtasks.models.calls import Call
from avgtasks.models.dynamic_shapes import example_call, probe_model, probe_shapes
from avgtasks.models.load import BuiltModelLoader
from avgtasks.models.placement import held_tensors, move_whole, register_device_tensors
from avgtasks.models.pt2_programs import load_exported, save_program
from avgtasks.models.running import CPU, running
from avgtasks.models.score import Evaluator
from avgtasks.models.stored_model import StoredModel, compare_with_recipes_model, score_stored
from avgtasks.models.user_code import UserCode
from avgtasks.search.candidates import Candidate
from avgtasks.search.strategies import SearchSettings, SearchSpace, search
from avgtasks.search.trials import Measure
from avgtasks.settings.options import Options

GPUS = torch.cuda.device_count()
needs_a_gpu = pytest.mark.skipif(GPUS < 1, reason="needs a CUDA device")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")
EVALUATOR = """
import torch
from support import project

def score(model, device):
    assert next(model.parameters()).device == torch.device(device)
    x = project.inputs()
    return (model(x.to(device)).cpu() - project.build()(x)).square().mean()
"""


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_a_gpu)])
def device(request):
    return torch.device(request.param)


def states(count=4):
    generator, right = torch.Generator().manual_seed(0), project.build().state_dict()
    return [
        right | {"last.bias": right["last.bias"] + torch.randn(2, generator=generator)}
        for _ in range(count)
    ]


def plan_of(weights, device):
    checkpoints = [as_checkpoint(state, f"epoch_{n}") for n, state in enumerate(states())]
    return plan_average(checkpoints, weights, Options(device=str(device)), True)


def loss_of(weights):
    """Only the last bias is off, so the loss is its mean squared error."""
    biases = torch.stack([state["last.bias"] for state in states()]).double()
    mean = torch.tensor(weights).double() @ biases / sum(weights)
    return (mean - project.build().last.bias).square().mean().item()


def loader_and_evaluator(device, build=project.build):
    Path("on_device.py").write_text(EVALUATOR)
    code = UserCode(Path.cwd())
    evaluator = Evaluator(code, "on_device:score", {"device": str(device)}, "loss", device)
    return BuiltModelLoader(build, "the test", code, device), evaluator


def in_child(program, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_search_scores_each_mix_on_the_device(device):
    loader, evaluator = loader_and_evaluator(device)

    def score(mixes):
        candidates = [Candidate(plan_of(m.weights, device), m.label, loader) for m in mixes]
        return [Measure.of(evaluator(each.model(), each.name), "loss") for each in candidates]

    winner, trials = search(
        SearchSpace("abcd", one_run=True), SearchSettings("auto", "min", 30), score
    )
    expected = [loss_of(trial.candidate.weights) for trial in trials]
    assert len(trials) > 4
    assert [trial.score for trial in trials] == pytest.approx(expected, rel=1e-3)
    assert winner.score == pytest.approx(loss_of(winner.candidate.weights), rel=1e-3)


def test_a_refresh_gives_the_statistics_of_the_batches(device):
    loader, _ = loader_and_evaluator(device)
    model = Candidate(plan_of([1] * 4, device), "mean", loader, "support.project:batches").model()
    assert model.norm.running_mean.device == device
    expected = project.build().first(project.inputs(3)).mean(0)
    torch.testing.assert_close(model.norm.running_mean.cpu(), expected, atol=1e-4, rtol=0)


def data_parallel():
    return torch.nn.DataParallel(project.build())


@pytest.mark.parametrize("build", [project.build, data_parallel])
def test_an_export_is_made_on_the_cpu_and_scored_on_the_device(device, build):
    loader, evaluator = loader_and_evaluator(device, build)
    plan, file = plan_of([1] * 4, device), Path("model.pt2")
    evaluator(loader.load(plan, "mean"), "mean")
    model = loader.load(plan, "mean", on_cpu=True)
    example = example_call(loader.code, "support.project:example", model)
    save_program(model, probe_shapes(loader.code, model, example), file)

    def load():
        program, example = load_exported(file, device)
        return program, [Call(*example)]

    stored = StoredModel("the export", "pt2", True, load, lambda: plan)
    result = score_stored(stored, evaluator, loader, [])
    assert result.scores.metrics["loss"] == pytest.approx(loss_of([1] * 4), rel=1e-3)
    assert "its stored model (pt2)" in result.basis
    assert compare_with_recipes_model(stored, loader, []).difference is None


class NamesItsDevice(project.Net):
    """It keeps its device, and tensors that `Module.to` does not know of."""

    def __init__(self, device):
        super().__init__()
        self.device, self.shift = device, torch.zeros(6, device=device)
        self.scales = [torch.ones(6, device=device)]

    def forward(self, x):
        return super().forward((x.to(self.device) + self.shift) * self.scales[0])


def probe_of(loader, plan):
    def example(model, device):
        return example_call(loader.code, "support.project:example", model, device)

    return probe_model(loader, plan, "mean", example)


def test_a_model_that_names_its_device_is_probed_there_and_its_pickle_runs_there(device):
    loader, evaluator = loader_and_evaluator(device, lambda: NamesItsDevice(device))
    probe = probe_of(loader, plan := plan_of([1] * 4, device))
    assert (probe.needs_gpu, probe.takes_any_batch) == (device != CPU, True)
    torch.save(loader.load(plan, "mean", on_cpu=True), "model.pth")
    pickled = torch.load("model.pth", weights_only=False)
    assert {tensor.device for tensor in held_tensors(pickled).values()} == {CPU}
    assert pickled.to(device).shift.device == device  # as a server moves it
    scores = evaluator(move_whole(pickled, device), "the pickle")
    assert scores.metrics["loss"] == pytest.approx(loss_of([1] * 4), rel=1e-3)


def test_a_model_that_fails_once_it_is_moved_to_the_cpu_is_probed_as_it_was_built():
    class Immobile(project.Net):
        def cpu(self):
            self.last.forward = None
            return self

    loader, _ = loader_and_evaluator(torch.device("cpu:0"), Immobile)  # in a GPU's place
    probe = probe_of(loader, plan_of([1] * 4, CPU))
    assert (probe.needs_gpu, probe.output.shape) == (True, (1, 2))


def test_every_tensor_of_a_pickle_reaches_the_device():
    meta = torch.device("meta")  # in a GPU's place
    moved = move_whole(NamesItsDevice(CPU), meta)
    assert {tensor.device for tensor in held_tensors(moved).values()} == {meta}
    register_device_tensors(moved)
    assert ("shift" in dict(moved.named_buffers()), "shift" in moved.state_dict()) == (True, False)


@needs_a_gpu
def test_deep_convolutions_compare_equal_despite_tf32():
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(12)))

    device, calls = torch.device("cuda:0"), [Call((torch.randn(2, 64, 16, 16),), {})]
    plan = plan_average([as_checkpoint(build().state_dict(), "convolutions")], [1], Options(), True)
    other_kernels = lambda: (build().to(device, memory_format=torch.channels_last), calls)  # noqa: E731
    stored = StoredModel("the holder", "pickle", False, other_kernels, lambda: plan)
    loader, _ = loader_and_evaluator(device, build)
    assert compare_with_recipes_model(stored, loader, []).difference is None


@needs_a_gpu
def test_a_pickle_and_a_program_from_the_gpu_open_with_the_gpu_hidden():
    def build():
        model = project.build().cuda()
        model.table = {"unregistered": torch.ones(3, device="cuda")}
        return model

    device = torch.device("cuda:0")
    loader, _ = loader_and_evaluator(device, build)
    plan = plan_of([1] * 4, device)
    program = torch.export.export(loader.load(plan, "mean"), (project.inputs().to(device),))
    torch.export.save(program, "model.pt2")
    torch.save(loader.load(plan, "mean", on_cpu=True), "model.pth")
    in_child(
        "import pathlib, torch; from support.project import inputs\n"
        "from avgtasks.models.pt2_programs import load_exported\n"
        "graph, _ = load_exported(pathlib.Path('model.pt2'), torch.device('cpu'))\n"
        "pickled = torch.load('model.pth', weights_only=False)\n"
        "torch.testing.assert_close(graph(inputs()), pickled(inputs()))",
        CUDA_VISIBLE_DEVICES="",
    )


@needs_a_gpu
def test_one_model_at_a_time_is_on_the_gpu():
    def build():
        model = project.build()
        model.register_buffer("ballast", torch.zeros(2**26), persistent=False)
        return model

    device = torch.device("cuda:0")
    loader, evaluator = loader_and_evaluator(device, build)
    plan = plan_of([1] * 4, CPU)
    evaluator(loader.load(plan, "mean"), "mean")
    with_one = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    holder = StoredModel("the holder", "pickle", False, lambda: (build().to(device), []), None)
    score_stored(holder, evaluator, loader, [])
    assert torch.cuda.max_memory_allocated(device) < with_one + 2**27


@needs_a_gpu
def test_running_out_of_memory_names_the_device():
    device = torch.device("cuda:0")
    with (
        pytest.raises(OutOfMemoryError, match="The test ran out of memory on cuda:0"),
        running(UserCode(Path.cwd()), device, "The test"),
    ):
        torch.empty(2**42, device=device)


@needs_two_gpus
def test_the_second_gpu_opens_nothing_on_the_first():
    in_child(
        "import torch; from gpu import test_models as tests\n"
        "device = torch.device('cuda:1')\n"
        "tests.test_a_search_scores_each_mix_on_the_device(device)\n"
        "build = tests.project.build\n"
        "tests.test_an_export_is_made_on_the_cpu_and_scored_on_the_device(device, build)\n"
        "assert torch._C._cuda_hasPrimaryContext(1) and not torch._C._cuda_hasPrimaryContext(0)"
    )


def test_none_of_this_needs_mlflow_prefect_or_pydantic():
    in_child(
        "import sys; sys.modules.update(mlflow=None, prefect=None, pydantic=None)\n"
        "from gpu import test_models as tests\n"
        "build = tests.project.build\n"
        "tests.test_an_export_is_made_on_the_cpu_and_scored_on_the_device(tests.CPU, build)"
    )
