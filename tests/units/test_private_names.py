"""Each private name of torch, transformers and accelerate is still there, and means the same."""

import logging
from collections import OrderedDict
from types import SimpleNamespace

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

from avgtasks import InputError
from avgtasks.models import accelerate_private, huggingface, torch_private, transformers_private
from avgtasks.models.calls import Call, is_transformed
from avgtasks.models.pt2_programs import size_check


@pytest.fixture(scope="module")
def program():
    class Net(nn.Module):
        def forward(self, pair):
            return OrderedDict(total=pair[0] + pair[1])

    return torch.export.export(Net(), ([torch.ones(3), torch.ones(3)],))


@pytest.fixture
def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_torchs_trees():
    tree = {"a": (1, "x"), "b": [2]}
    assert torch_private.leaves_by_path(tree) == {"['a'][0]": 1, "['a'][1]": "x", "['b'][0]": 2}
    assert torch_private.tree_leaves(tree) == [1, "x", 2]
    assert torch_private.tree_map_only(str, len, tree) == {"a": (1, 1), "b": [2]}


def test_a_layers_own_tables():
    layer = nn.BatchNorm1d(2, track_running_stats=False)
    assert torch_private.parameters_of(layer)["weight"] is layer.weight
    assert torch_private.buffers_of(layer)["running_mean"] is None
    assert torch_private.children_of(nn.Sequential(layer)) == {"0": layer}


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm])
def test_batchnorms_share_a_base_class(kind):
    assert issubclass(kind, torch_private.BatchNorm)
    assert not issubclass(nn.InstanceNorm1d, torch_private.BatchNorm)


def test_a_tensor_inside_vmap_is_told_from_a_plain_one():
    seen = []
    torch.vmap(lambda row: seen.append(is_transformed(row)) or row)(torch.ones(2, 2))
    assert seen == [True]
    assert not is_transformed(torch.ones(2))


def test_a_programs_guards_reject_other_sizes(program):
    is_allowed = size_check(program)
    assert is_allowed(Call(([torch.ones(3), torch.ones(3)],), {}))
    assert not is_allowed(Call(([torch.ones(4), torch.ones(4)],), {}))


def test_a_program_without_guards_is_refused(program):
    unguarded = SimpleNamespace(module=lambda: program.module(check_guards=False))
    with pytest.raises(InputError, match="no check of its input sizes"):
        size_check(unguarded)


def test_a_programs_containers(program):
    assert torch_private.container_types(program) == {tuple, list, dict, OrderedDict}


def test_the_logger_of_exports(program):
    assert isinstance(logging.root.manager.loggerDict[torch_private.EXPORT_LOGGER], logging.Logger)


def test_what_a_transformers_model_declares(llama):
    assert transformers_private.no_split_classes(llama) == ["LlamaDecoderLayer"]
    assert transformers_private.inputs_not_to_move(llama)  # its cache, under whatever name
    assert transformers_private.declared_ties(llama) == {
        "lm_head.weight": "model.embed_tokens.weight"
    }


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("Wav2Vec2ForSequenceClassification", "audio-classification"),
        ("ViTForImageClassification", "image-classification"),
        ("Wav2Vec2ForCTC", "automatic-speech-recognition"),
        ("WhisperForConditionalGeneration", "automatic-speech-recognition"),
        ("BertForSequenceClassification", None),
    ],
)
def test_transformers_tables_of_tasks(architecture, task):
    assert transformers_private.audio_or_image_task(architecture) == task


def test_the_class_of_a_pipeline():
    assert transformers_private.pipeline_class_name("fill-mask") == "FillMaskPipeline"


def test_accelerates_hooks():
    model = accelerate.cpu_offload(nn.Linear(2, 2), torch.device("cpu"))
    hooks = [hook for _, _, hook in accelerate_private.hooks_of(model)]
    (hook,) = filter(accelerate_private.offloads, hooks)
    used = "weights_map tied_params_map tied_params_names offload_buffers place_submodules"
    assert set(used.split()) <= vars(hook).keys()
    assert accelerate_private.execution_device(hook) == torch.device("cpu")
    assert accelerate_private.weight_stores(hook)[0] is hook.weights_map


def test_each_task_of_peft_has_the_base_class_that_peft_would_choose():
    chosen = {
        task: getattr(peft, f"Auto{kind.__name__}")._target_class.__name__
        for task, kind in peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.items()
    }
    assert chosen == huggingface.AUTO_CLASS_OF_TASK
