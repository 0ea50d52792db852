"""Trains GPT-2 on the sources of Python's standard library, in examples/gpt2.cc and in PyTorch, from the same weights
and on the same batches. It fails unless the held-out losses are within 1%. It needs a GPU and transformers.

usage: torch_gpt2.py PROGRAM [STEPS]
"""

import math
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
from compare import environment
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

BATCH, LENGTH, WIDTH = 16, 256, 768


def loss_of(model: Any, tokens: Any, batch: int) -> Any:
    starts = [row * 2_654_435_761 % (len(tokens) - LENGTH) for row in range(batch * BATCH, (batch + 1) * BATCH)]
    rows = torch.stack([tokens[start : start + LENGTH + 1] for start in starts]).long()
    with torch.autocast("cuda", torch.float16):
        logits = model(rows[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def train(model: Any, text: bytes, steps: int) -> float:
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).cuda()
    training, held_out = tokens.split([len(tokens) - len(tokens) // 20, len(tokens) // 20])
    groups = [
        {
            "params": [weight for weight in model.parameters() if (weight.dim() > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 0.2 / WIDTH, (0.9, 0.95), fused=True)
    warmup = steps // 10

    def share(step: int) -> float:
        return (
            (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        )

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    scaler = torch.amp.GradScaler(init_scale=4096)
    for step in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, training, step)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    with torch.no_grad():
        return sum(float(loss_of(model, held_out, batch)) for batch in range(20)) / 20


def main(program: str, steps: str = "1000") -> None:
    text = b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=LENGTH, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        Path(folder, "text").write_bytes(text)
        command = [program, f"{folder}/text", f"{folder}/run", steps, f"{folder}/model.safetensors"]
        output = subprocess.run(command, env=environment(folder), stdout=subprocess.PIPE, check=True).stdout
    ours, theirs = float(output.split()[2]), train(model.cuda(), text, int(steps))
    print(output.decode(errors="replace"))
    print(f"{len(text):,} bytes, {steps} steps: held-out loss {ours:.4f} in Mezzo, {theirs:.4f} in PyTorch")
    sys.exit(not abs(ours / theirs - 1) <= 0.01)


if __name__ == "__main__":
    main(*sys.argv[1:])
