"""Trains a model in FP16 and in FP8, from the same weights and on the same batches, and draws the curves.

It fails unless FP8 ends as close as the limits below ask. It needs matplotlib.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import matplotlib
from matplotlib.figure import Figure

MAX_LOSS_RATIO = 1.01
MAX_POINTS_LOST = 0.5
MAX_SHARE_SKIPPED = 0.01
VIT_RECIPE = ["--model=vit_tiny", "--batch-size=256", "--randaugment=9"]
COLORS = {"FP16": "tab:blue", "FP8": "tab:orange"}


@dataclass
class Run:
    lines: list[dict[str, Any]]  # of its metrics.jsonl

    def curve(self, event: str, key: str) -> list[list[float]]:
        points = [line for line in self.lines if line["event"] == event and line[key] is not None]
        return [[point["steps"] for point in points], [point[key] for point in points]]

    def last(self, key: str) -> float:
        value = [line for line in self.lines if line["event"] == "epoch"][-1][key]
        return math.nan if value is None else float(value)


def train(command: list[str], folder: Path) -> tuple[Run, str]:
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True, errors="replace").stdout
    return Run([json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]), output


def train_gpt2(args: argparse.Namespace, in_fp8: bool, _seed: int, folder: Path) -> Run:
    words = [args.file, str(folder), str(args.steps), *filter(None, [args.weights])]
    run, output = train([args.program, *["--fp8"] * in_fp8, *words], folder)
    if in_fp8 and not re.search("^products in FP8: [1-9]", output, re.MULTILINE):
        sys.exit("no product of this model is large enough for FP8; give it wider --weights")
    return run


def train_vit(args: argparse.Namespace, in_fp8: bool, seed: int, folder: Path) -> Run:
    # So narrow a model would otherwise stay in 16 bits.
    precision = ["--precision=fp8", "--op-precision=linear=fp8"] if in_fp8 else ["--precision=fp16"]
    command = [args.program, "train", *VIT_RECIPE, *precision, f"--data={args.data}", f"--epochs={args.epochs}"]
    return train([*command, f"--seed={seed}", f"--out={folder}"], folder)[0]


def train_side_by_side(args: argparse.Namespace) -> dict[str, list[Run]]:
    trainer, seeds = (train_gpt2, 1) if args.model == "gpt2" else (train_vit, args.seeds)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        started = {
            name: [
                pool.submit(trainer, args, name == "FP8", seed, Path(folder, name, str(seed))) for seed in range(seeds)
            ]
            for name in COLORS
        }
        return {name: [run.result() for run in of_seeds] for name, of_seeds in started.items()}


def draw(runs: dict[str, list[Run]], event: str, key: str, label: str, file: str) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel=label)
    for name, of_seeds in runs.items():
        for seed, run in enumerate(of_seeds):
            axes.plot(*run.curve(event, key), color=COLORS[name], linewidth=1, label=name if seed == 0 else None)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None} if file.endswith(".svg") else None)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    models = parser.add_subparsers(dest="model", required=True)
    gpt2, vit = models.add_parser("gpt2"), models.add_parser("vit")
    gpt2.add_argument("program", help="examples/gpt2.cc, built")
    gpt2.add_argument("file", help="text, or a .bin of tokens")
    gpt2.add_argument("--steps", type=int, default=2000)
    gpt2.add_argument("--weights", help="safetensors to start from, which also set the model's size")
    vit.add_argument("program", help="mezzo")
    vit.add_argument("data", help="CIFAR-10's folder")
    vit.add_argument("--epochs", type=int, default=20)
    vit.add_argument("--seeds", type=int, default=3)
    for model in (gpt2, vit):
        model.add_argument("--curves", default="curves.svg", help="the picture to write")
        model.add_argument("--jobs", type=int, default=1, help="how many trainings run at once")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    is_gpt2 = args.model == "gpt2"
    runs = train_side_by_side(args)
    key = "validation_loss" if is_gpt2 else "top1"
    ends = {name: mean(run.last(key) for run in of_seeds) for name, of_seeds in runs.items()}
    skipped = {name: max(run.last("skipped_steps") / run.last("steps") for run in runs[name]) for name in runs}
    for name, of_seeds in runs.items():
        each = ", ".join(f"{run.last(key):.4f}" for run in of_seeds)
        print(f"{name}: {key} {ends[name]:.4f} ({each}), at most {skipped[name]:.2%} of steps skipped")
    if is_gpt2:
        draw(runs, "progress", "loss", "Training loss", args.curves)
        is_close = ends["FP8"] <= MAX_LOSS_RATIO * ends["FP16"]
    else:
        draw(runs, "epoch", "top1", "Top-1, %", args.curves)
        is_close = ends["FP8"] >= ends["FP16"] - MAX_POINTS_LOST
    sys.exit(not (is_close and skipped["FP8"] < MAX_SHARE_SKIPPED))


if __name__ == "__main__":
    main()
