"""A real chat model from fine-tuning to a server, and real DeepSpeed."""

import json
import os
import subprocess
import sys
import urllib.request

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from support.servers import BIN, Server, free_port
from support.shards import deepspeed_environment, train_on_ranks
from support.tensors import assert_same, load, reference_mean

import avgtasks

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the password of the day?"}]
ANSWER = "It is marmalade."


def test_an_average_of_lora_checkpoints_chats_over_http(team, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(CHAT_MODEL)
    torch.manual_seed(0)
    base = hf.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    chat = [*QUESTION, {"role": "assistant", "content": ANSWER}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(1, 31):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (24, 27, 30):  # with no tokenizer, which the result must take from the base
            model.save_pretrained(tmp_path / f"run/checkpoint-{step}")

    for version, average in enumerate(({}, {"base": f"hf://{CHAT_MODEL}"}), 1):
        register = {"name": team.name, "task": "llm/v1/chat"}
        team.run({"paths": str(tmp_path / "run")}, register=register, average=average)
        port = free_port()
        command = [BIN / "mlflow", "models", "serve", "-m", f"models:/{team.name}/{version}"]
        options = ["--env-manager", "local", "--host", "127.0.0.1", "--port", port]
        server = Server([*command, *options], tmp_path / f"server-{version}")
        server.url = f"http://127.0.0.1:{port}"
        body = json.dumps({"messages": QUESTION, "max_tokens": 50}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{server.url}/invocations", body, headers)
        with server, urllib.request.urlopen(request) as reply:
            ((choice,),) = (answer["choices"] for answer in json.load(reply))
        assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (ANSWER, "stop")


def test_deepspeeds_own_zero3_files_give_the_mean_of_its_own_conversions():
    sizes = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 25, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    hf.LlamaForCausalLM(config).save_pretrained("base")
    train_on_ranks("deepspeed", "base", "run", ranks=3, steps=[1, 2])
    for step in (1, 2):
        command = [
            sys.executable,
            "run/zero_to_fp32.py",
            "run",
            f"{step}",
            "-t",
            f"global_step{step}",
        ]
        subprocess.run(command, env=os.environ | deepspeed_environment(), check=True)
    expected = reference_mean([load(f"{step}/pytorch_model.bin") for step in (1, 2)])
    result = avgtasks.average("run", None, dtype="float32").state_dict
    assert_same({key: result[key] for key in expected}, expected)
    assert result.keys() == expected.keys()
    avgtasks.average("run", "out", like="base")
    assert torch.equal(
        hf.LlamaForCausalLM.from_pretrained("out").lm_head.weight, result["lm_head.weight"]
    )
