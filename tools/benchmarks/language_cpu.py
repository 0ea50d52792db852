"""Times SmolLM2's LoRA step and its sampling on the CPU, against transformers and PEFT in FP32.

usage: language_cpu.py MEZZO
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import peft
import torch
import transformers


def of_mezzo(precision: str, *flags: str) -> float:
    common = ["--model=smollm2_135m", "--device=cpu", f"--precision={precision}", "--json"]
    result = subprocess.run([sys.argv[1], "bench", *flags, *common], check=True, stdout=subprocess.PIPE)
    return float(json.loads(result.stdout)["tokens_per_s"])


def rate_of(work: Callable[[], object], tokens: int) -> float:
    rates = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        rates.append(tokens / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def show(name: str, theirs: float, *flags: str) -> None:
    ours = ", ".join(f"{of_mezzo(precision, *flags):.1f} in {precision}" for precision in ("fp32", "bf16"))
    print(f"{name}: PyTorch {theirs:.1f} tokens/s; Mezzo {ours}", flush=True)


def main() -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for length in (32, 512):
        sample = partial(model.generate, torch.ones(1, length, dtype=torch.long), min_new_tokens=64, max_new_tokens=64)
        show(f"64 tokens after {length}", rate_of(sample, 64), "sample", f"--length={length}")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(ids: torch.Tensor) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for rows, length in ((1, 64), (4, 128), (1, 1024)):
        theirs = rate_of(partial(step, torch.randint(40_000, (rows, length))), rows * length)
        show(f"LoRA, {rows} x {length}", theirs, "step", "--lora=16", f"--batch-size={rows}", f"--length={length}")


if __name__ == "__main__":
    main()
