import argparse
import json
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from support.tensors import save_all

import avgtasks


def notices_for_folders(*contents):
    for number, files in enumerate(contents):
        for path, content in ({"config.json": {}} | files).items():
            file = Path(f"in_{number}", path)
            file.parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(content) if isinstance(content, dict) else content
            file.write_bytes(text.encode())
            if file.name == "config.json":
                weights = {"fc.weight": torch.full((2, 2), float(number))}
                save_file(weights, file.with_name("model.safetensors"))
    return " ".join(avgtasks.average("in_*", "out").notices)


def notices_for_files(*extras):
    payloads = [
        {"state_dict": {"fc.weight": torch.full((2, 2), float(number))}} | extra
        for number, extra in enumerate(extras)
    ]
    return " ".join(avgtasks.average(save_all(payloads), "out.pt").notices)


def ids(tokens):
    return {token: row for row, token in enumerate(tokens)}


def sentencepiece(tokens):
    return "".join(f"\n\x08\n\x01{token}\x15\0\0\0\0" for token in tokens) + "\x12\x02\x18\x01"


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("tokenizer.json", lambda tokens: {"model": {"vocab": ids(tokens)}}),
        ("tokenizer.json", lambda tokens: {"model": {"vocab": [[t, -1.0] for t in tokens]}}),
        (
            "tokenizer.json",
            lambda tokens: {
                "added_tokens": [{"id": i, "content": t} for t, i in ids(tokens).items()]
            },
        ),
        (
            "tokenizer_config.json",
            lambda tokens: {
                "added_tokens_decoder": {i: {"content": t} for t, i in ids(tokens).items()}
            },
        ),
        ("added_tokens.json", ids),
        ("tokenizer/vocab.json", ids),
        ("vocab.txt", "\n".join),
        ("label_map.json", ids),
        ("dict.en.txt", lambda tokens: "".join(f"{token} 5\n" for token in tokens)),
        ("spiece.model", sentencepiece),
        ("config.json", lambda tokens: {"id2label": dict(enumerate(tokens))}),
        ("2_Dense/config.json", lambda tokens: {"label2id": ids(tokens)}),
    ],
)
def test_a_moved_row_is_refused_and_a_renamed_one_is_named(path, content):
    with pytest.raises(avgtasks.InputError, match="in_0.*id 1 is 'a' instead of 'b', id 2 is 'b'"):
        notices_for_folders({path: content("xab")}, {path: content("xba")})
    assert not Path("out").exists()
    notices = notices_for_folders({path: content("xab")}, {path: content("xcb")})
    assert "id 1 is 'a' instead of 'c'" in notices


@pytest.mark.parametrize("name", ["labels.txt", "obj.names", "units.txt"])
def test_labels_beside_lone_files_count_whatever_the_output(name):
    paths = save_all([{"fc.weight": torch.full((2, 2), 1.0 * n)} for n in (1, 3)], "seed_{}/net.pt")
    for path, text in zip(paths, ("cat 0\ndog 1\n", "dog 0\ncat 1\n"), strict=True):
        path.with_name(name).write_text(text)
    for inputs in (paths, "."):
        with pytest.raises(avgtasks.InputError, match="other ids"):
            avgtasks.average(inputs, "out.pt")


def test_a_placeholder_that_names_several_rows_has_not_moved():
    older, newer = ({"classes": ["N/A", name, "N/A"]} for name in ("N/A", "dog"))
    assert "renamed" in notices_for_files(older, newer)


def test_classes_of_a_head_that_is_not_averaged_may_move():
    payloads = [
        {"model": {"fc.weight": torch.ones(2), "head.weight": torch.ones(len(c), 2)}, "classes": c}
        for c in (["no", "yes"], ["no", "maybe", "yes"])
    ]
    result = avgtasks.average(save_all(payloads), None, keys="common")
    assert len(result.state_dict["head.weight"]) == 3


@pytest.mark.parametrize(
    ("older", "differs"),
    [
        ({"chat_template.jinja": "{{ a }}"}, False),
        ({"tokenizer_config.json": {"chat_template": "{{ a }}"}}, False),
        ({"tokenizer_config.json": {"chat_template": "{{ b }}"}}, True),
        ({}, True),
    ],
)
def test_a_chat_template_that_differs_is_named(older, differs):
    notices = notices_for_folders(older, {"chat_template.jinja": "{{ a }}"})
    assert ("chat template of in_0" in notices) == differs


def test_sentencepiece_files_may_differ_outside_their_pieces():
    retrained = sentencepiece("xab") + "\x12\x02\x18\x02"
    assert not notices_for_folders({"a.spm": sentencepiece("xab")}, {"a.spm": retrained})


def test_a_damaged_sentencepiece_file_is_compared_by_its_bytes():
    whole = sentencepiece("xab")
    assert "the bytes" in notices_for_folders({"a.spm": whole[:15]}, {"a.spm": whole})


@pytest.mark.parametrize(("tokens", "is_noticed"), [("xab", False), ("xba", True)])
def test_without_protobuf_sentencepiece_files_are_compared_by_their_bytes(
    tokens, is_noticed, monkeypatch
):
    monkeypatch.setitem(sys.modules, "google.protobuf.empty_pb2", None)
    older = {"spiece.model": sentencepiece("xab"), "other.model": "a", "vocab.txt": "a\r\n"}
    newest = {"spiece.model": sentencepiece(tokens), "other.model": "b", "vocab.txt": "a\n"}
    assert ("protobuf is not installed" in notices_for_folders(older, newest)) == is_noticed


def test_one_vocabulary_in_different_files():
    older = {"vocab.txt": "x\nb\n", "added_tokens.json": {"a": 2}}
    with pytest.raises(avgtasks.InputError, match="id 1"):
        notices_for_folders(older, {"tokenizer.json": {"model": {"vocab": ids("xab")}}})


def test_formatting_and_bookkeeping_give_no_notice():
    config = {"eps": 1, "id2label": {"0": "a", "1": "b"}}
    older = {
        "config.json": config | {"_name_or_path": "x", "transformers_version": "4"},
        "tokenizer.json": {"model": {"vocab": {"a": 0, "b": 1}}, "truncation": {"max_length": 3}},
        "vocab.txt": "a\r\nb\r\n",
        "other.model": "not a protobuf",
        "trainer_state.json": {"global_step": 1},
    }
    newest = {
        "config.json": config | {"eps": 1.0, "transformers_version": "5", "new_default": True},
        "tokenizer.json": json.dumps({"model": {"vocab": {"b": 1, "a": 0}}}, indent=2),
        "other.model": "nor this",
        "trainer_state.json": {"global_step": 2},
    }
    assert not notices_for_folders(older, newest)


def test_settings_are_shown_with_both_values():
    older = {"config.json": {"rope": {"theta": 10}}, "1_Pooling/pooling_config.json": {"cls": True}}
    newest = {
        "config.json": {"rope": {"theta": 50}},
        "1_Pooling/pooling_config.json": {"cls": False},
    }
    notices = notices_for_folders(older, newest)
    assert "rope.theta (10 in in_0, 50 in the newest)" in notices
    assert "1_Pooling/pooling_config.json: cls (True in in_0, False in the newest)" in notices


def module_with(names):
    module = torch.nn.Linear(1, 1)
    module.names = dict(enumerate(names))
    return {"detector": module}


@pytest.mark.parametrize(
    "entry",
    [
        lambda names: {"classes": list(names)},
        lambda names: {"meta": {"CLASSES": tuple(names)}},
        lambda names: {"class_to_idx": ids(names)},
        lambda names: {"word2idx": ids(names)},
        lambda names: {"idx_to_label": dict(enumerate(names))},
        lambda names: {"cfg": OmegaConf.create({"data": {"labels": list(names)}})},
        module_with,
    ],
)
def test_class_names_in_a_torch_file(entry):
    with pytest.raises(avgtasks.InputError, match="id 0 is 'a' instead of 'b'"):
        notices_for_files(entry("ab"), entry("ba"))
    assert "id 0 is 'a' instead of 'c'" in notices_for_files(entry("ab"), entry("cb"))


def test_counts_by_class_are_not_names():
    older = {"class_counts": ids("ab"), "tokens": {"train": 500, "val": 40}}
    newest = {"class_counts": ids("ba"), "tokens": {"train": 900, "val": 40}}
    assert not notices_for_files(older, newest)


@pytest.mark.parametrize("wrap", [dict, lambda d: argparse.Namespace(**d), OmegaConf.create])
def test_hyper_parameters_in_a_torch_file(wrap):
    def entry(rate, run):
        settings = {"drop_path": rate, "output_dir": f"runs/{run}", "start_epoch": run, "seed": run}
        optimizer = {"state": {}, "param_groups": [{"lr": run}]}
        return {"hyper_parameters": wrap(settings), "best_loss": run, "opt": optimizer}

    assert notices_for_files(entry(0.1, 1), entry(0.2, 2)) == (
        "The configs differ in hyper_parameters.drop_path (0.1 in epoch_0.pt, 0.2 in the newest); "
        "the newest's is kept."
    )


def start(seed):
    generator = torch.Generator().manual_seed(seed)
    state = {f"{layer}.weight": torch.randn(32, 32, generator=generator) for layer in range(3)}
    return state | {"norm.weight": torch.ones(4096), "positions": torch.arange(4096.0).view(64, 64)}


def warnings(states):
    notices = avgtasks.average(save_all(states), "out.pt", force=True).notices
    return [notice for notice in notices if "independently initialised" in notice]


def mixed(a, b, share):
    return {key: (1 - share) * a[key] + share * b[key] for key in a}


def test_only_the_input_from_another_start_is_warned_of():
    (warning,) = warnings([start(0), mixed(start(1), start(2), 0.1), start(1)])
    assert warning.startswith("epoch_0.pt looks")


def test_many_tiny_layers_are_enough_to_tell():
    torch.manual_seed(0)
    assert warnings([{f"{n}.weight": torch.randn(5, 5) for n in range(12)} for _ in range(2)])


def test_a_run_that_forgets_its_start_is_not_warned_of():
    assert not warnings([mixed(start(0), start(1), share) for share in (0, 0.5, 1)])


def test_layers_that_start_from_zero_are_not_warned_of():
    def early(step):
        grown = {key: 1e-3 * step * value for key, value in start(step).items()}
        lora = {"q.lora_A.weight": start(9)["0.weight"], "q.lora_B.weight": grown["0.weight"]}
        return lora, start(9) | {"2.weight": grown["2.weight"]}

    for states in zip(*map(early, range(3)), strict=True):
        assert not warnings(states)


@pytest.mark.parametrize("path", ["tokenizer.json", "vocab.json"])
@pytest.mark.parametrize(("tokens", "differs"), [("xyz", False), ("xyq", True)])
def test_an_id_that_is_written_as_text_is_that_number(path, tokens, differs):
    def content(tokens, kind):
        vocabulary = {token: kind(row) for token, row in ids(tokens).items()}
        if path == "vocab.json":
            return vocabulary
        added = [{"id": vocabulary.pop(tokens[-1]), "content": tokens[-1]}]
        return {"model": {"vocab": vocabulary}, "added_tokens": added}

    notices = notices_for_folders({path: content(tokens, str)}, {path: content("xyz", int)})
    assert ("are not the newest's" in notices) == differs
