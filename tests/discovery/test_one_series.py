"""A folder stands for one series, or for one checkpoint from each of several trainings."""

import random
from glob import glob
from pathlib import Path

import pytest
import torch
from support.layouts import files_in, write_tree
from support.series import formats_in, offered, planned, reasons, save, save_in_order, taken
from support.tensors import load
from torch.distributed import checkpoint as dcp

import avgtasks
from avgtasks import InputError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def weights(value, name="fc.weight"):
    return {name: torch.full((2, 2), float(value))}


@pytest.mark.parametrize(
    "other",
    [
        "pretrained",
        "last",
        "teacher_step_50000",
        "model_224_fp16",
        "model_3_ema",
        "model_1_fp16 model_2_fp16 model_3_fp16",
        "model_3_merged model_2_merged",
        "best_2 best_3",
        "init/model",
        "acc_0.91 acc_0.93",
        "avg_1 avg_2 avg_3 avg_4 avg_5",
    ],
)
def test_what_lies_beside_a_series_is_left_out(other):
    others = save_in_order(other)
    paths = save_in_order("model_1 model_2 model_3")
    for inputs in ("run", "run/*"):
        assert taken(inputs) == taken(inputs, last=3) == paths
    assert set(others) <= set(reasons(planned()))
    assert planned(last=2).notices == ()


@pytest.mark.parametrize(
    ("series", "other"),
    [
        ("epoch_10 epoch_20 epoch_30", "epoch_25_ema"),
        ("crash_detector_1 crash_detector_2 crash_detector_3", "pretrained_epoch_100"),
    ],
)
def test_a_file_with_a_step_of_its_own_neither_joins_nor_displaces_a_series(series, other):
    paths = save_in_order(f"{series} {other}")
    assert taken() == paths[:3]


def test_headers_settle_which_number_is_the_step_but_not_which_series():
    for epoch, step in enumerate((900, 500, 700)):
        save(f"run/c_{epoch + 1}_{step}.pt", epoch, step=step)
    assert taken(last=1) == ["run/c_1_900.pt"]
    save_in_order("ema_epoch_1 ema_epoch_2")
    with pytest.raises(InputError, match="two series"):
        planned()


def test_a_range_of_steps_never_drops_a_fraction_in_silence():
    save_in_order("epoch_0.5 epoch_1 epoch_1.5 epoch_2")
    with pytest.raises(InputError, match="needs whole numbers"):
        planned(steps="1:2")


def test_another_model_is_mentioned_and_can_be_named():
    paths = save_in_order("epoch_1 epoch_2 last pretrained")
    (notice,) = planned().notices
    assert "pretrained" in notice
    assert "last" not in notice
    for other in (paths[3], "run/pre*"):
        assert taken(["run/epoch*", other]) == [*paths[:2], paths[3]]
    assert taken(["run", paths[3]]) == [*paths[:2], paths[3]]


@pytest.mark.parametrize(
    ("series", "rest"),
    [
        ("epoch-1 epoch-2 epoch-3", "epoch-4_swa epoch-5_swa"),
        ("epoch-1 epoch-2 epoch-3", "epoch-4_swa"),
        ("epoch_1 epoch_2 epoch_3", "finetune_epoch_4"),
        ("version_0/epoch_1 version_0/epoch_2", "version_1/epoch_7 version_1/epoch_8"),
        ("m1_epoch_7 m1_epoch_8", "m2_epoch_17 m2_epoch_18"),
        ("a/epoch_1 a/epoch_2", "b/epoch_3"),
    ],
)
def test_files_that_continue_the_numbering_force_a_choice(series, rest):
    paths = save_in_order(f"{series} {rest}")
    assert paths in offered()
    assert paths[: len(series.split())] in offered()


@pytest.mark.parametrize("newest", ["best_epoch_4", "final_model_epoch_4", "epoch_4_loss=0.3"])
def test_a_callbacks_save_belongs_to_the_series(newest):
    paths = save_in_order(f"epoch_1 epoch_2 epoch_3 {newest}")
    assert taken() == taken(last=4) == paths


@pytest.mark.parametrize("label", ["val", "test", "dev", "acc", "f1", "mAP", "mIoU", "fold"])
def test_a_score_or_a_split_is_no_step(label):
    paths = save_in_order(" ".join(f"{label}_{number}" for number in (8800, 9000, 9400)))
    assert taken() == paths
    with pytest.raises(InputError, match="is unknown"):
        planned(last=2)


@pytest.mark.parametrize(
    ("soup", "beside"),
    [
        ("a b", ""),
        ("seed_0/model seed_1/model", "pretrained"),
        ("code/model math/model", "pretrained"),
        ("seed_0 seed_1", "pretrained"),
        ("a/loss=0.3 b/loss=0.2", ""),
        ("0/epoch_9 1/epoch_9", ""),
        ("a/epoch_9 b/epoch_3", ""),
    ],
)
def test_a_soup_has_one_checkpoint_from_each_training(soup, beside):
    paths = save_in_order(f"{soup} {beside}")
    assert sorted(taken()) == paths[:2]


@pytest.mark.parametrize(
    "names",
    [
        "a/loss=0.3 a/loss=0.2 b/loss=0.4 b/loss=0.1",
        "gen_loss=0.3 gen_loss=0.2 disc_loss=0.4 disc_loss=0.1",
        "a/best a/last b/final",
        "epoch=3-loss=0.5 epoch=3-loss=0.7 epoch=4-loss=0.4",
    ],
)
def test_several_checkpoints_from_several_trainings_are_refused(names):
    paths = save_in_order(names)
    with pytest.raises(InputError, match="Name only the files"):
        planned()
    assert sorted(taken(paths)) == sorted(paths)


@pytest.mark.parametrize(
    "names",
    [
        "train/weights/best train2/weights/best train3/weights/best",
        "try1/model try2/model try3/model",
        "seed_0/best seed_1/best seed_2/best",
        "version_0/epoch=3 version_1/epoch=5 version_2/epoch=9",
    ],
)
def test_trainings_have_no_order_whatever_their_numbers_and_headers(names):
    paths = [f"run/{name}.pt" for name in names.split()]
    for epoch, path in enumerate(paths):
        save(path, epoch, epoch=epoch)
    assert sorted(taken()) == sorted(taken("run/**/*.pt")) == paths
    with pytest.raises(InputError, match="is unknown|3 trainings"):
        planned(last=2)


def test_a_last_that_is_newer_than_the_series_is_mentioned():
    for epoch in (1, 2, 3):
        save(f"run/epoch={epoch}.ckpt", epoch, epoch=epoch)
    for epoch, count in ((3, 0), (9, 1)):
        save("run/last.ckpt", epoch, epoch=epoch)
        assert len(planned(last=2).notices) == count


def test_the_ranks_of_several_steps_are_not_one_checkpoint():
    save_in_order("m_1000.rank_0 m_1000.rank_1 m_2000.rank_0 m_2000.rank_1")
    with pytest.raises(InputError, match="per-rank shards.*Consolidate"):
        avgtasks.average("run", "out")


def test_a_number_that_all_checkpoints_have_inside_is_no_step():
    for number in (1, 2, 3):
        files = {"model.safetensors": weights(number), "config.json": {}}
        for stage in ("pre_step_3_normalizer", "post_step_0_unnormalizer"):
            files[f"policy_{stage}.safetensors"] = {"action.mean": torch.zeros(6)}
        write_tree(f"run/checkpoints/0{number}0000/pretrained_model", files)
    for inputs in ("run", sorted(glob("run/*/*")), sorted(glob("run/*/*/*"))):
        avgtasks.average(inputs, "out", last=2, force=True)
        assert load("out/model.safetensors")["fc.weight"][0, 0] == 2.5
        assert len(files_in("out")) == 4


@pytest.mark.parametrize("copy", ["consolidated/consolidated.pth", "weights.pt"])
def test_a_copy_that_only_some_checkpoints_hold_is_left_out(copy):
    for number in (1, 2, 3, 4):
        dcp.save({"model": weights(number)}, checkpoint_id=f"run/{number}000", no_dist=True)
        if number % 2 == 0:
            write_tree(f"run/{number}000", {copy: weights(number)})
    result = avgtasks.average("run", "out.pt", last=3)
    assert (load("out.pt")["fc.weight"][0, 0], result.notices) == (3, ())
    assert any(uri.startswith(f"run/4000/{copy[:7]}") for uri in reasons(result))


def test_a_part_that_one_checkpoint_lacks_is_no_copy():
    for number in (1, 2, 3):
        write_tree(
            f"run/step_{number}", {"actor.pt": weights(number), "critic.pt": weights(-number)}
        )
    Path("run/step_2/critic.pt").unlink()
    with pytest.raises(InputError, match="has weights in critic.pt"):
        planned()


def test_weights_that_cannot_be_averaged_give_way_to_the_whole_model_beside_them():
    shard = {"_flat_param": torch.empty(0), "fc.weight": torch.empty(0)}
    for number in (1, 2, 3):
        files = {f"model_rank_{rank}.pt": shard for rank in (0, 1)}
        files |= {"huggingface/model.safetensors": weights(number), "huggingface/config.json": {}}
        write_tree(f"run/global_step_{number}0/actor", files)
    assert avgtasks.average("run", None, last=2).state_dict["fc.weight"][0, 0] == 2.5


def test_only_remedies_that_work_are_offered():
    paths = save_in_order("model_1 model_2 model_3 short_1 short_2 odd_1 odd_2 odd_3")
    save("run/odd_3.pt", 0, size=3)
    assert offered(last=3) == [paths[:3]]


NAMES = ["epoch_{}", "checkpoint-{}", "step={:06d}", "{:07d}", "vit_b_16_{}", "run-7_iter{}"]
# The weights in a checkpoint's folder. Without any, the checkpoint is a file.
PARTS = [
    [],
    [],
    ["model.pt"],
    ["a/b/net.pt"],
    ["actor.pt", "critic.pt"],
    ["net.pt", "norm_step_3.pt"],
]
SIDE_FILES = [
    "pretrained.pt",
    "last.pt",
    "avg_5.pt",
    "model_fp16.pt",
    "tmp_9.pt",
    "export/model.pt",
]
WRONG = 1000


def random_run(chance):
    """Write a run folder. Return its series' values, and those of a second series if it has one."""
    folder = "/".join(
        [
            "run",
            *chance.sample(["logs", "version_0", "checkpoints", "2026-01-05"], chance.randrange(3)),
        ]
    )
    name, parts = chance.choice(NAMES), chance.choice(PARTS)
    first, gap = chance.choice([0, 1, 95, 2000]), chance.choice([1, 5, 1000])
    steps = [first + gap * index for index in range(chance.randint(3, 6))]

    def write(folder, name, offset):
        for index, step in enumerate(steps):
            path, value = f"{folder}/{name.format(step)}", offset + index
            for number, part in enumerate(parts):
                write_tree(path, {part: weights(value, f"layer{number}.weight")})
            if not parts:
                write_tree(".", {f"{path}.pt": weights(value)})
            elif index % 2 and has_copies:
                write_tree(path, {"merged/model.pt": weights(WRONG)})
        return [offset + index for index in range(len(steps))]

    has_copies = chance.random() < 0.4
    series = [write(folder, name, 0)]
    for side in chance.sample(SIDE_FILES, chance.randrange(4)):
        write_tree(chance.choice([folder, "run"]), {side: weights(WRONG)})
    write_tree(folder, {"optimizer.pt": {"state": {}, "param_groups": []}, "config.json": {}})
    if chance.random() < 0.2:
        series.append(write(folder, f"ema_{name}", 100))
    elif folder != "run" and chance.random() < 0.3:
        series.append(write(f"{folder}_b", name, 100))
    return series


@pytest.mark.parametrize("seed", range(150))
def test_a_random_run_folder_is_averaged_rightly_or_refused_with_a_remedy_that_works(seed):
    chance = random.Random(seed)
    series, last = random_run(chance), chance.choice([None, 3])

    def values(**options):
        state = avgtasks.average("run", None, last=last, **options).state_dict
        (value,) = {round(tensor.mean().item(), 3) for tensor in state.values()}
        return value

    means = [round(sum(own[-(last or 0) :]) / (last or len(own)), 3) for own in series]
    if len(series) == 1:
        assert values() == means[0]
    else:
        with pytest.raises(InputError) as refusal:
            values()
        assert sorted(values(step_format=text) for text in formats_in(refusal.value)) == means
