import pytest

from avgtasks.discovery.steps import steps_of
from avgtasks.formats import filenames


@pytest.mark.parametrize(
    ("paths", "steps"),
    [
        (["epoch=2-step=30.ckpt", "epoch=10-step=110-v1.ckpt", "last.ckpt"], [30, 110, None]),
        (["epoch=02-val_loss=0.29.ckpt", "epoch=03-val_loss=0.32.ckpt"], [2, 3]),
        (["checkpoint_3_900.pt", "checkpoint_4_1200.pt"], [900, 1200]),
        (["checkpoint9.pt", "checkpoint10.pt", "checkpoint_best.pt"], [9, 10, None]),
        (["resnet50_7.pth.tar", "resnet50_12.pth.tar"], [7, 12]),
        (["checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors"], [500, 1000]),
        (["model.epoch.9.pt", "model.epoch.10.pt"], [9, 10]),
        (["step_750k.pt", "step_1M.pt", "step_1.5M.pt"], [750_000, 1_000_000, 1_500_000]),
        (["ep1-ba1500-rank0.pt", "ep1-ba2000-rank0.pt"], [1500, 2000]),
        (["vit_b_16_1.pt", "vit_b_16_2.pt", "vit_b_16_init.pt"], [1, 2, None]),
        (["checkpoint1.pt", "checkpoint2.pt", "checkpoint_1_900.pt"], [1, 2, None]),
        (["c1.pt", "c2.pt", "c3.pt", "c_1_90.pt", "c_2_180.pt"], [1, 2, 3, None, None]),
        (["model_fp16.pt", "model_fp32.pt"], [None, None]),
        (["acc_0.91.pt", "acc_0.87.pt"], [None, None]),
    ],
)
def test_steps_in_names(paths, steps):
    assert steps_of(paths) == steps


def test_training_state_is_told_from_weights_by_name():
    state = ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin", "optim_3.pt"]
    weights = ["model.safetensors", "optimized_model.pt", "epoch_3.pt", "encoder.pt"]
    weights += ["random_crop.pt", "scheduler_cosine.pt", "with_sampler.pt"]
    state += ["epoch_3_optimizer.pt", "optimizer_step_5.pt"]
    assert [name for name in state + weights if filenames.is_weight_file(name)] == weights
