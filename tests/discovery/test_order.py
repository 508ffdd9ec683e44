import itertools
import random
from pathlib import Path

import pytest
import torch
from support.series import offered, planned, reasons, save, save_in_order, taken

import avgtasks
from avgtasks import InputError


@pytest.mark.parametrize(
    "oldest_first",
    [
        "tok_900M tok_1B tok_1.5B tok_12B",
        "m_500 m_1k m_1.5k m_20k",
        "m_500Mtokens m_900Mtokens m_1Btokens m_2Btokens",
        "step_800 step_1_200 step_9_600 step_10_400",
        "w_500 w_1_000 w_999_000 w_1_000_000",
        "net_8epoch_99acc net_9epoch_97acc net_10epoch_98acc net_11epoch_90acc",
        "net_8_epoch_99_acc net_9_epoch_97_acc net_10_epoch_98_acc net_11_epoch_90_acc",
        "acc99_ep8 acc97_ep9 acc98_ep10 acc90_ep11",
        "900steps 1000steps 1100steps 1200steps",
        "0.91_8 0.95_9 0.93_10 0.92_11",
        "checkpoint8 checkpoint16 checkpoint32 checkpoint64",
        "m_2025-12-30 m_2025-12-31 m_2026-01-01 m_2026-1-10",
        "m_2026-03-09T23:59:01 m_2026-03-10T08:00:00 m_2026-03-10T21:10:00 m_2026-04-01T00:00:09",
        "20260330-2210 20260331-0941 20260331-2115 20260401-0850",
        "m_20260330_900 m_20260330_1200 m_20260331_2600 m_20260401_3000",
        "m_1700000000 m_1700003600 m_1700007200 m_1700010800",
        "m_Nov29 m_Nov30 m_Dec01 m_Dec02",
        "m_Dec30 m_Dec31 m_Jan01 m_Jan02",
        "m_30Nov2025 m_1Dec2025 m_5Apr2026 m_1Aug2026",
        "epoch_0_step_100 epoch_0_step_200 epoch_1_step_100 epoch_1_step_200",
        "epoch_0_batch_500 epoch_0_batch_1000 epoch_1_batch_500 epoch_1_batch_1000",
        "epoch_0/step_100 epoch_0/step_200 epoch_1/step_300 epoch_1/step_400",
        "epoch_0.5 epoch_1.0 epoch_1.5 epoch_10.0",
        "ep100_8 ep100_9 ep100_10 ep100_11",
        "s_8_f3a9c1d2 s_9_0b7e4a11 s_10_9c2d77ab s_11_1a2b3c4d",
        "epoch_1_avg_loss_0.9 epoch_2_avg_loss_0.8 epoch_3_avg_loss_0.7 epoch_4_avg_loss_0.6",
        "resnet50_epoch_8_loss resnet50_epoch_9_loss resnet50_epoch_10_loss resnet50_epoch_11_loss",
        "dec_10 dec_20 dec_30 dec_40",
        "two_layer_10 two_layer_20 two_layer_30 two_layer_40",
        "epoch-8-of-20 epoch-9-of-20 epoch-10-of-20 epoch-11-of-20",
        "m_19990000 m_20010101 m_20500000 m_30000000",
        "swa_8 swa_9 swa_10 swa_11",
        "8/model 9/model 10/model 11/model",
    ],
)
def test_clear_names_are_read_without_a_word(oldest_first):
    paths = save_in_order(oldest_first)
    for inputs in ("run", "run/**/*.pt", sorted(paths)):
        result = planned(inputs, last=3)
        assert ([used.path for used in result.inputs], result.notices) == (paths[1:], ())


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        ("m_8_95 m_9_94 m_10_92 m_11_93", "m_10_92 m_11_93"),
        ("m_95_8 m_94_9 m_92_10 m_93_11", "m_92_10 m_93_11"),
        ("m_Jan5 m_Apr5 m_Jul5 m_Oct5", "m_Jul5 m_Oct5"),
        ("epoch_1 epoch_2 epoch_3 step_100 step_200", "epoch_2 epoch_3"),
        ("epoch_1 epoch_2 epoch_3 step_100 step_200", "step_100 step_200"),
        ("model_1 model_2 model_3 ema_1 ema_2 ema_3", "ema_2 ema_3"),
        ("g_fp16_1 g_fp16_2 d_fp16_1 d_fp16_2", "g_fp16_1 g_fp16_2"),
        ("g_fp16_1 g_fp16_2 d_1 d_2", "g_fp16_1 g_fp16_2"),
        ("g_10 g_20 g_30 g_10_ema g_20_ema g_30_ema", "g_20 g_30"),
        (
            "a_2026-01-01 a_2026-02-01 a_2026-03-01 b_2026-01-01 b_2026-02-01",
            "a_2026-02-01 a_2026-03-01",
        ),
        ("s1_step_1_000 s1_step_2_000 s2_step_750 s2_step_1_000", "s2_step_750 s2_step_1_000"),
        (
            "stage1/epoch_8 stage1/epoch_9 stage2/epoch_0 stage2/epoch_1",
            "stage2/epoch_0 stage2/epoch_1",
        ),
        ("pre/epoch_8 pre/epoch_9 fine/epoch_0 fine/epoch_1", "fine/epoch_0 fine/epoch_1"),
        ("epoch_1 epoch_2 old/epoch_1 old/epoch_2", "epoch_1 epoch_2"),
        ("seed_0/m_1 seed_0/m_2 seed_1/m_1 seed_1/m_2", "seed_0/m_1 seed_0/m_2"),
        ("seed_1/model seed_2/model seed_3/model", "seed_2/model seed_3/model"),
        ("lr0.1_ep1 lr0.1_ep2 lr0.01_ep3 lr0.01_ep4", "lr0.1_ep1 lr0.1_ep2"),
        ("ema_0.9_10 ema_0.9_20 ema_0.99_10 ema_0.99_20", "ema_0.99_10 ema_0.99_20"),
        ("sd-v1.5-10 sd-v1.5-20 xl-v1.5-10 xl-v1.5-20", "sd-v1.5-10 sd-v1.5-20"),
        ("focal_loss_10 focal_loss_20 focal_loss_30", "focal_loss_20 focal_loss_30"),
        ("m-v1 m-v2 m-v3", "m-v2 m-v3"),
        (
            "version_0/c/epoch=0-step=5 version_0/c/epoch=1-step=10 "
            "version_1/c/epoch=0-step=5 version_1/c/epoch=1-step=10",
            "version_1/c/epoch=0-step=5 version_1/c/epoch=1-step=10",
        ),
    ],
)
def test_two_readings_are_refused_with_a_format_that_works(names, meant):
    save_in_order(names)
    assert [f"run/{name}.pt" for name in meant.split()] in offered(last=2)


def test_two_series_are_refused_unless_they_are_named_and_no_order_is_needed():
    paths = save_in_order("version_0/epoch_1 version_0/epoch_2 version_1/epoch_1 version_1/epoch_2")
    assert offered() == [paths[2:], paths[:2]]
    assert "two trainings" in planned(paths).notices[0]
    assert taken(paths, steps="2:") == paths[1::2]
    assert offered(weights="linear") == [paths[2:], paths[:2]]
    assert offered(paths, last=2) == [paths[2:], paths[:2]]


def test_a_resumed_training_is_one_series_and_says_so():
    paths = save_in_order("version_0/epoch_1 version_0/epoch_2 version_1/epoch_3 version_1/epoch_4")
    assert taken(last=3) == paths[1:]
    assert "Read as one training" in planned(last=3).notices[0]


def test_a_format_says_which_files_and_where():
    paths = save_in_order("a[x]_7_10 a[x]_5_20 a[x]_6_30 b_1_40")
    result = planned(step_format="a[x]_{loss}_{step:02d}.pt", last=2)
    assert [(used.path, used.step) for used in result.inputs] == [(paths[1], 20), (paths[2], 30)]
    assert reasons(result)[paths[3]] == "it does not match step_format"
    with pytest.raises(InputError, match="matches no checkpoint"):
        planned(step_format="c_{step}.pt")
    with pytest.raises(InputError, match=r"put \{step\} in it once"):
        planned(step_format="a_*.pt")


@pytest.mark.parametrize("names", ["loss_0.9 loss_0.5 loss_0.3", "acc_91 acc_88 acc_90", "c a b"])
def test_names_without_a_step_need_the_headers_or_the_user(names):
    paths = save_in_order(names)
    with pytest.raises(InputError, match="newest of .* is unknown"):
        planned(last=2)
    assert taken(paths, last=2) == paths[1:]
    assert "last given is the newest" in planned(sorted(paths), last=2).notices[0]
    for epoch, path in enumerate(paths):
        save(path, epoch, epoch=epoch)
    assert taken(last=2) == taken(sorted(paths), last=2) == paths[1:]


def test_dates_with_the_day_first_are_not_guessed():
    save_in_order("m_29-11-2025 m_30-11-2025 m_01-12-2025")
    with pytest.raises(InputError, match="day first"):
        planned(last=2)


def test_a_header_says_which_number_is_the_step():
    paths = [f"run/m_{score}_{epoch + 1}.pt" for epoch, score in enumerate((95, 91, 94, 92))]
    for epoch, path in enumerate(paths):
        save(path, epoch, epoch=epoch)
    assert taken(last=2) == paths[2:]


def adam_after(steps):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight])
    optimizer.state[weight] = {"step": torch.tensor(float(steps)), "exp_avg": torch.ones(2)}
    return optimizer.state_dict()


@pytest.mark.parametrize("counter", ["global_step", "optimizer"])
def test_names_that_rotate_are_contradicted(counter):
    for slot, step in enumerate((50, 60, 20, 30, 40)):
        save(
            f"run/ckpt_{slot}.pt",
            step,
            **{counter: adam_after(step) if counter == "optimizer" else step},
        )
    with pytest.raises(InputError, match="goes back from 50 to 20"):
        planned(last=2)
    assert offered(last=2) == [["run/ckpt_3.pt", "run/ckpt_4.pt"]]
    assert "goes back" in planned(last=2, step_format="ckpt_{step}.pt").notices[0]
    assert planned().notices == ()


def test_a_counter_that_starts_again_is_no_contradiction():
    for epoch, (step, made) in enumerate([(90, 10), (40, 20), (70, 5)]):
        save(f"run/m_{epoch}.pt", epoch, epoch=epoch, step=step, optimizer=adam_after(made))
    assert taken(last=2) == ["run/m_1.pt", "run/m_2.pt"]


def test_save_times_show_an_abandoned_branch_but_a_copy_is_not_refused():
    def with_times(oldest_first):
        for time, epoch in enumerate(oldest_first):
            save(f"run/epoch_{epoch}.pt", epoch, time=60 * time)

    shuffled = [random.Random(seed).sample(range(12), 12) for seed in range(10)]
    for order in (range(12), sorted(range(12), key=str), range(11, -1, -1), *shuffled):
        with_times(order)
        assert (taken(last=1), planned(last=2).notices) == (["run/epoch_11.pt"], ())
    with_times([0, 1, 2, 3, 7, 8, 9, 10, 11, 4, 5, 6])
    with pytest.raises(InputError, match="epoch_6.pt was saved after run/epoch_11.pt"):
        planned(last=2)
    assert offered(last=1) == [["run/epoch_11.pt"]]
    assert taken(last=2, steps=":6") == ["run/epoch_5.pt", "run/epoch_6.pt"]


def test_no_order_of_copying_a_few_files_is_refused():
    for order in itertools.permutations(range(4)):
        for time, epoch in enumerate(order):
            save(f"run/epoch_{epoch}.pt", epoch, time=60 * time)
        assert taken(last=1) == ["run/epoch_3.pt"]


@pytest.mark.parametrize(
    "name",
    ["avg_30", "swa_model_9", "recovery-3-500", "tmp_7", "9.pt.tmp", "vgg_16", "8_backup"],
)
def test_a_file_beside_the_series_is_not_the_newest_unless_it_is_named(name):
    paths = save_in_order("0 1 2 3")
    save(other := f"run/{name}{'' if '.' in name else '.pt'}", 99)
    for inputs in ("run", "run/*"):
        assert taken(inputs, last=2) == paths[2:]
        assert other in reasons(planned(inputs, last=2))
    assert set(taken([paths[0], other])) == {paths[0], other}


def test_our_own_averages_are_known_whatever_their_names():
    paths = save_in_order("epoch_1 epoch_2 epoch_3")
    ours = ["run/epoch_9.pt", "run/mix_1.safetensors", "run/mix_2.safetensors", "run/final.pt"]
    for number, name in enumerate(ours, 2):
        avgtasks.average(paths[:2], name, weights=[1, number])
    assert (taken(), taken(last=2)) == (paths, paths[1:])
    assert {reasons(planned())[name] for name in ours} == {"it is an average that avgtasks wrote"}
    assert taken([*paths, ours[0]], last=2) == paths[1:]
    assert taken("run/mix_*") == ours[1:3]
    assert taken([paths[0], ours[3]]) == [paths[0], ours[3]]


def test_copies_beside_a_series_are_no_second_series():
    paths = save_in_order("epoch_1 epoch_2 epoch_3 epoch_4")
    for name, value in (("best_2", 1), ("best_3", 2), ("last", 3), ("best_model_epoch_4", 3)):
        save(f"run/{name}.pt", value)
    avgtasks.average("run", "out.pt", last=3)
    assert torch.load("out.pt")["fc.weight"][0, 0] == 2
    assert len(taken()) == len(paths)
    assert Path(taken(last=1)[0]).name in ("epoch_4.pt", "best_model_epoch_4.pt")


@pytest.mark.parametrize(
    ("names", "inputs", "weights"),
    [
        ("epoch=8-a epoch=10-b", ["run/epoch=10-*", "run/epoch=8-*"], [0.75, 0.25]),
        ("epoch_9/model epoch_11/model", ["run/epoch_11/*", "run/epoch_9/*"], [0.75, 0.25]),
        ("500M/model 1B/model", ["run"], [0.25, 0.75]),
    ],
)
def test_numbers_follow_the_arguments_and_then_one_trainings_steps(names, inputs, weights):
    paths = save_in_order(names)
    result = planned(inputs, weights=[1, 3])
    assert {used.path: used.weight for used in result.inputs} == dict(
        zip(paths, weights, strict=True)
    )


def test_numbers_as_weights_follow_the_names_and_say_where_that_is_not_by_age():
    save_in_order("b/epoch_3 a/epoch_9")
    result = planned("run/*/*.pt", weights=[1, 3])
    assert {used.path: used.weight for used in result.inputs} == {
        "run/a/epoch_9.pt": 0.25,
        "run/b/epoch_3.pt": 0.75,
    }
    assert "not oldest first" in result.notices[0]
