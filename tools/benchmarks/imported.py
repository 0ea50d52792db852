"""Exports a published network for `mezzo bench step`, or times it in mezzo.Trainer and prints one JSON line.

usage: imported.py NAME BATCH FILE.onnx|train
"""

import json
import statistics
import sys
import time

import torch
from torch_networks import published


def time_trainer(model: torch.nn.Module, x: torch.Tensor) -> dict[str, float]:
    """With a new batch at each step, from the device."""
    import mezzo

    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = [x.to(device), x.flip(0).to(device)]
    labels = torch.zeros(len(x), dtype=torch.long, device=device)
    start = time.perf_counter()
    trainer = mezzo.Trainer(model, torch.nn.functional.cross_entropy, torch.optim.AdamW(model.parameters(), 1e-4))
    trainer.step(batches[0], labels)
    skipped = trainer.status().skipped_steps
    first = time.perf_counter() - start
    times: list[float] = []
    steps = 10 if device == "cuda" else 1
    while len(times) < 7:
        start = time.perf_counter()
        for step in range(steps):
            trainer.step(batches[step % 2], labels)
        before, skipped = skipped, trainer.status().skipped_steps
        seconds = time.perf_counter() - start
        if seconds < 0.05 and steps == 10:
            steps, times = 100, []  # or the wait for the status would count
        elif skipped == before:
            times.append(seconds * 1e3 / steps)
    return {"ms": statistics.median(times), "first_step_s": first}


def main(name: str, batch: str, action: str) -> None:
    model, x = published(name, int(batch))
    if action == "train":
        print(json.dumps(time_trainer(model, x)))
    else:
        torch.onnx.export(model.train(), (x,), action, opset_version=23, optimize=False, verbose=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
