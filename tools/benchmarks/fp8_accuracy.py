"""Trains a model in 16 bits and in FP8, from the same weights and on the same batches, and draws the curves.

It fails unless FP8 ends as close as the limits below ask. It needs matplotlib, and for Llama transformers.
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

MAX_LOSS_RATIO = 1.005
MAX_POINTS_LOST = 0.5
MAX_SHARE_SKIPPED = 0.01
VIT_RECIPE = ["--model=vit_tiny", "--batch-size=256", "--randaugment=9"]
LLAMA_SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 3, "num_attention_heads": 16}
COLORS = {"16 bits": "tab:blue", "FP8": "tab:orange"}


@dataclass
class Run:
    lines: list[dict[str, Any]]  # of its metrics.jsonl

    def curve(self, event: str, key: str) -> list[list[float]]:
        points = [line for line in self.lines if line["event"] == event and line[key] is not None]
        return [[point["steps"] for point in points], [point[key] for point in points]]

    def last(self, key: str) -> float:
        value = [line for line in self.lines if line["event"] == "epoch"][-1][key]
        return math.nan if value is None else float(value)


def train(command: list[str], folder: Path) -> Run:
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True, errors="replace").stdout
    if re.search("^products in FP8: 0", output, re.MULTILINE):
        sys.exit("no product ran in FP8, as on the CPU, where the batches are too small")
    return Run([json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()])


def write_llamas(args: argparse.Namespace, folder: Path) -> None:
    """Random weights for each seed, with a vocabulary that holds the file's tokens."""
    import numpy
    import torch
    import transformers

    vocabulary = math.ceil((int(numpy.fromfile(args.file, numpy.uint32).max()) + 1) / 128) * 128
    config = transformers.LlamaConfig(vocab_size=vocabulary, eos_token_id=0, tie_word_embeddings=True, **LLAMA_SIZES)
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / str(seed))


def train_llama(args: argparse.Namespace, in_fp8: bool, seed: int, folder: Path) -> Run:
    words = ["--lr=6e-4", args.file, str(folder), str(args.steps), str(folder.parents[1] / str(seed))]
    return train([args.program, *["--fp8"] * in_fp8, *words], folder)


def train_vit(args: argparse.Namespace, in_fp8: bool, seed: int, folder: Path) -> Run:
    # So narrow a model would otherwise stay in 16 bits.
    precision = ["--precision=fp8", "--op-precision=linear=fp8"] if in_fp8 else ["--precision=fp16"]
    command = [args.program, "train", *VIT_RECIPE, *precision, f"--data={args.data}", f"--epochs={args.epochs}"]
    return train([*command, f"--seed={seed}", f"--out={folder}"], folder)


def train_side_by_side(args: argparse.Namespace) -> dict[str, list[Run]]:
    trainer = train_llama if args.model == "llama" else train_vit
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        if args.model == "llama":
            write_llamas(args, Path(folder))
        started = {
            name: [
                pool.submit(trainer, args, name == "FP8", seed, Path(folder, name, str(seed)))
                for seed in range(args.seeds)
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
    llama, vit = models.add_parser("llama"), models.add_parser("vit")
    llama.add_argument("program", help="examples/gpt2.cc, built")
    llama.add_argument("file", help="a .u32 of tokens, with 0 between documents")
    llama.add_argument("--steps", type=int, default=2000)
    llama.add_argument("--seeds", type=int, default=2)
    vit.add_argument("program", help="mezzo")
    vit.add_argument("data", help="CIFAR-10's folder")
    vit.add_argument("--epochs", type=int, default=20)
    vit.add_argument("--seeds", type=int, default=3)
    for model in (llama, vit):
        model.add_argument("--curves", default="curves.svg", help="the picture to write")
        model.add_argument("--jobs", type=int, default=1, help="how many trainings run at once")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    is_llama = args.model == "llama"
    runs = train_side_by_side(args)
    key = "validation_loss" if is_llama else "top1"
    ends = {name: mean(run.last(key) for run in of_seeds) for name, of_seeds in runs.items()}
    skipped = {name: max(run.last("skipped_steps") / run.last("steps") for run in runs[name]) for name in runs}
    for name, of_seeds in runs.items():
        each = ", ".join(f"{run.last(key):.4f}" for run in of_seeds)
        print(f"{name}: {key} {ends[name]:.4f} ({each}), at most {skipped[name]:.2%} of steps skipped")
    if is_llama:
        draw(runs, "progress", "loss", "Training loss", args.curves)
        pairs = zip(runs["FP8"], runs["16 bits"], strict=True)
        is_close = all(narrow.last(key) <= MAX_LOSS_RATIO * wide.last(key) for narrow, wide in pairs)
    else:
        draw(runs, "epoch", "top1", "Top-1, %", args.curves)
        is_close = ends["FP8"] >= ends["16 bits"] - MAX_POINTS_LOST
    sys.exit(not (is_close and skipped["FP8"] < MAX_SHARE_SKIPPED))


if __name__ == "__main__":
    main()
