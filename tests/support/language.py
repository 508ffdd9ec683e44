"""A tiny GPT-2 with tied embeddings, and Hugging Face's Trainer around it."""

import functools
import os

import mlflow
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

WORDS = [f"w{number}" for number in range(20)]


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_positions": 300, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=20, bos_token_id=0, eos_token_id=0, **sizes)
    ).eval()


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w0", bos_token="w0"
    )


def sentences():
    return (torch.arange(16)[:, None] + torch.arange(8)) % 20


def loss(model):
    with torch.no_grad():
        return model(sentences(), labels=sentences()).loss.item()


def with_adapter(model, seed=0, **options):
    torch.manual_seed(seed)
    defaults = {"r": 2, "target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **defaults | options))


def train(team, variant, output="trained", resume=None, callbacks=None, **options):
    upload = str(int(variant != "on_disk"))
    os.environ.update(HF_MLFLOW_LOG_ARTIFACTS=upload, MLFLOW_EXPERIMENT_NAME=team.name)
    model = gpt2()
    if variant == "sharded":
        model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size="2KB")
    if variant == "lora":
        model.save_pretrained(base := os.path.abspath("base"))
        model = with_adapter(GPT2LMHeadModel.from_pretrained(base))
    arguments = TrainingArguments(
        output,
        report_to="mlflow",
        use_cpu=True,
        disable_tqdm=True,
        learning_rate=0.3,
        lr_scheduler_type="constant",
        per_device_eval_batch_size=16,
        eval_strategy="steps",
        eval_steps=6 if variant == "misaligned" else 4,
        save_steps=4,
        **{"max_steps": 20} | options,
    )
    data = [{"input_ids": row, "labels": row} for row in sentences()]
    words = None if variant == "sharded" else tokenizer()
    trainer = Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=words,
        callbacks=callbacks,
    )
    trainer.train(resume)
    mlflow.end_run()
    return mlflow.last_active_run().info.run_id
