"""Holds Llama, Qwen and SmolLM2, and their adapters, against transformers and PEFT.   usage: language.py LANGUAGE"""

import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def error_of(actual, expected):
    return float((actual - expected).abs().max() / (expected.max() - expected.min()))


def check(name, source, folder, *, packed=False, lora=None):
    model = load(source.removeprefix("hf:"))
    ids, targets = torch.randint(model.config.vocab_size, (2, 2, 41))
    ids[1, 5] = model.config.pad_token_id or 0
    targets[0, :3] = -100
    batch = {"ids": ids, "targets": targets}
    if packed:
        batch["positions"] = torch.stack([torch.arange(41) % 17, torch.arange(41) % 30])
    save_file({key: value.float() for key, value in batch.items()}, folder / "io")
    command = [sys.argv[1], source, folder / "io", folder / "out"]
    if lora:
        model = peft.get_peft_model(model, lora)
        model.save_pretrained(folder / "adapter")
        command.append(folder / "adapter")
    subprocess.run(command, check=True)
    ours = load_file(folder / "io")

    logits = model(ids, position_ids=batch.get("positions"), use_cache=False).logits
    loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    gradients = {
        key.removeprefix("base_model.model.").replace(".default", "").replace(".modules_to_save", ""): parameter.grad
        for key, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert set(ours) - {*batch, "logits", "loss", "sample"} == set(gradients)
    of_logits = error_of(ours["logits"], logits.detach())
    of_gradients = [error_of(ours[key], gradient) for key, gradient in gradients.items()]
    print(
        f"{name}: logits off by {of_logits:.1e} of their range, {len(gradients)} gradients by {max(of_gradients):.1e}"
    )
    assert of_logits <= 1e-4
    assert abs(ours["loss"] - loss) <= 1e-4
    assert all(error <= 1e-3 for error in of_gradients)

    with torch.no_grad():
        row = torch.cat([ids[0], ours["sample"].long()])
        assert model(row[None, :-1]).logits[0, 40:].argmax(-1).tolist() == row[41:].tolist()
        expected = model(ids).logits
        assert error_of(load(folder / "out/model")(ids).logits, expected) <= 1e-4
        if lora:
            adapted = peft.PeftModel.from_pretrained(load(source.removeprefix("hf:")), folder / "out/adapter")
            assert error_of(adapted(ids).logits, expected) <= 1e-6


def small(folder, kind, **settings):
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **heads, **settings)
    )
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="100KB")
    return str(folder)


torch.manual_seed(0)
stretched = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
llama3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **stretched}
with tempfile.TemporaryDirectory() as scratch:
    work = Path(scratch)
    check("Llama 3", small(work / "a", "llama", rope_parameters=llama3, tie_word_embeddings=True), work)
    linear = {"rope_type": "linear", "factor": 2.0}
    check(
        "Llama with biases",
        small(work / "b", "llama", rope_parameters=linear, attention_bias=True, mlp_bias=True),
        work,
    )
    check("Qwen 2.5", small(work / "c", "qwen2", rope_parameters={"rope_type": "yarn", **stretched}), work)
    qwen3 = small(work / "d", "qwen3", head_dim=32)
    check("Qwen 3", qwen3, work)
    check("Qwen 3, packed", qwen3, work, packed=True)
    with_head = peft.LoraConfig(r=4, use_rslora=True, init_lora_weights=False, modules_to_save=["lm_head"])
    check("Qwen 3 with LoRA", qwen3, work, lora=with_head)
    check("SmolLM2", "hf:" + SMOL, work)
    everywhere = peft.LoraConfig(r=16, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    check("SmolLM2 with LoRA, packed", "hf:" + SMOL, work, packed=True, lora=everywhere)
