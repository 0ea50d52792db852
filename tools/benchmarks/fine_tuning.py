"""Fine-tunes timm's weights with `mezzo train` and no other flag, and then with timm by the recipe that Mezzo chose.

usage: fine_tuning.py MEZZO DATA WEIGHTS [SEEDS [FLAG ...]]
DATA has train/ and val/. WEIGHTS is a folder from the Hugging Face Hub, with config.json and model.safetensors.
If it also has net.onnx, Mezzo trains that.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import timm
import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

# Those of run_config.proto, for what a saved config leaves out.
DEFAULTS = {
    "kind": "sgd",
    "decays_vectors": "true",
    "label_smoothing": "0.1",
    "min_crop_area": "0.08",
    "warmup": "0.2",
}


def with_mezzo(mezzo: str, data: Path, weights: Path, seed: int) -> tuple[float, dict[str, str]]:
    with tempfile.TemporaryDirectory() as out:
        start = ["--model", str(weights / "net.onnx")] if (weights / "net.onnx").exists() else ["--init", str(weights)]
        flags = ["--data", str(data), *start, "--seed", str(seed), "--out", out, "--json", *sys.argv[5:]]
        lines = subprocess.run([mezzo, "train", *flags], check=True, stdout=subprocess.PIPE, text=True).stdout
        recipe = dict(re.findall(r"(\w+): (\S+)", Path(out, "config.textproto").read_text()))
    return json.loads(lines.splitlines()[-1])["top1"], DEFAULTS | recipe


def make_optimizer(model: Any, recipe: dict[str, str]) -> torch.optim.Optimizer:
    head = set(model.get_classifier().parameters())
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for parameter in model.parameters():
        lr = float(recipe["head_lr" if parameter in head and "head_lr" in recipe else "lr"])
        decays = recipe["decays_vectors"] == "true" or parameter.ndim > 1
        groups.setdefault((lr, float(recipe["weight_decay"]) * decays), []).append(parameter)
    listed = [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]
    if recipe["kind"] == "sgd":
        return torch.optim.SGD(listed, momentum=0.9, nesterov=True)
    return torch.optim.AdamW(listed)


def with_timm(data: Path, weights: Path, seed: int, recipe: dict[str, str]) -> float:
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = json.loads((weights / "config.json").read_text())
    stored = {"file": str(weights / "model.safetensors")}
    model: Any = timm.create_model(config["architecture"], pretrained=True, pretrained_cfg_overlay=stored)
    prepare = timm.data.resolve_data_config(pretrained_cfg=config["pretrained_cfg"])
    scale = (float(recipe["min_crop_area"]), 1.0)
    augment = timm.data.create_transform(**prepare, is_training=True, scale=scale, color_jitter=None)
    train = ImageFolder(data / "train", augment)
    validation = ImageFolder(data / "val", timm.data.create_transform(**prepare))
    model.reset_classifier(len(train.classes))
    model.to(device)

    batch = int(recipe["batch_size"])
    steps = int(recipe["epochs"]) * (len(train) // batch)
    warmup = round(float(recipe["warmup"]) * steps)
    optimizer = make_optimizer(model, recipe)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: (i + 1) / warmup if i < warmup else (steps - i) / (steps - warmup)
    )
    loader = DataLoader(train, batch, shuffle=True, drop_last=True, num_workers=4, persistent_workers=True)
    smoothing = float(recipe["label_smoothing"])
    for _ in range(int(recipe["epochs"])):
        for images, labels in loader:
            optimizer.zero_grad()
            functional.cross_entropy(model(images.to(device)), labels.to(device), label_smoothing=smoothing).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.no_grad():
        right = sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in DataLoader(validation, batch))
    return 100 * right / len(validation)


def main() -> None:
    mezzo, data, weights = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    ours, theirs = [], []
    for seed in range(int(sys.argv[4]) if len(sys.argv) > 4 else 3):
        top1, recipe = with_mezzo(mezzo, data, weights, seed)
        ours.append(top1)
        theirs.append(with_timm(data, weights, seed, recipe))
        print(f"{weights.name}, seed {seed}: Mezzo {ours[-1]:.1f}%, timm {theirs[-1]:.1f}%", flush=True)
    print(f"{weights.name}, mean: Mezzo {mean(ours):.1f}%, timm {mean(theirs):.1f}%")


if __name__ == "__main__":
    main()
