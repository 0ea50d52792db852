"""Times mezzo.Trainer, with a new batch at each step, beside `mezzo bench step` on the same network's ONNX file.

usage: python_step.py [MODEL[:BATCH] ...]
It needs the wheel, timm and transformers. compare.py times PyTorch.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mezzo
import timm
import torch
import transformers
from torch_networks import build

BATCHES = {"resnet20": 128, "resnet50": 256, "swin": 128, "bert": 64, "llama": 16}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Head(torch.nn.Module):
    """Only the logits of a classifier, for which `bench step` has a loss."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> Any:
        return self.model(ids).logits


def network(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    if name == "bert":
        model = transformers.BertForSequenceClassification(transformers.BertConfig())
        return Head(model), torch.ones(batch, 256, dtype=torch.long)
    if name == "llama":
        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
        config = transformers.LlamaConfig(num_key_value_heads=4, pad_token_id=0, use_cache=False, **sizes)
        return Head(transformers.LlamaForSequenceClassification(config)), torch.ones(batch, 1024, dtype=torch.long)
    if name == "resnet20":
        return next(build(name, batch, 32, "cpu")[0].children()), torch.randn(batch, 3, 32, 32)
    return timm.create_model({"swin": "swin_tiny_patch4_window7_224"}.get(name, name)), torch.randn(batch, 3, 224, 224)


def through_python(model: torch.nn.Module, x: torch.Tensor) -> tuple[float, float]:
    """The first step in seconds, and the median of the later ones in milliseconds."""
    trainer = mezzo.Trainer(model, torch.nn.functional.cross_entropy, torch.optim.AdamW(model.parameters(), 1e-4))
    batches = [x.to(DEVICE, copy=True) for _ in range(2)]
    labels = torch.zeros(len(x), dtype=torch.long, device=DEVICE)
    times: list[float] = []
    while len(times) < 8:
        steps = 10 if times and DEVICE == "cuda" else 1
        skipped, start = trainer.status().skipped_steps, time.perf_counter()
        for step in range(steps):
            trainer.step(batches[step % 2], labels)
        if trainer.status().skipped_steps == skipped or not times:
            times.append((time.perf_counter() - start) / steps)
    return times[0], 1e3 * statistics.median(times[1:])


def through_cpp(model: torch.nn.Module, x: torch.Tensor, file: Path) -> float:
    torch.onnx.export(model.train(), (x,), file, opset_version=23, optimize=False, verbose=False)
    command = [sys.executable, "-m", "mezzo", "bench", "step", "--json", f"--model={file}"]
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["ms"])


def main() -> None:
    for choice in sys.argv[1:] or BATCHES:
        name, _, batch = choice.partition(":")
        model, x = network(name, int(batch or BATCHES[name]))
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MEZZO_CACHE_DIR"] = folder
            first, later = through_python(model, x)
            plain = through_cpp(model, x, Path(folder, "net.onnx"))
        print(f"{name}, batch {len(x)}: first step {first:.1f} s, then {later:.2f} ms; C++ {plain:.2f} ms", flush=True)


if __name__ == "__main__":
    main()
