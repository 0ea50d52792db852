"""Holds exports against onnxruntime and timm.   usage: exports.py MEZZO EXPORTS [MODEL ...]"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

MEZZO, EXPORTS, *CHOSEN = sys.argv[1:]


def mezzo(*arguments):
    run = subprocess.run([MEZZO, *map(str, arguments), "--json"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def expect_close(what, actual, expected):
    error = float(np.abs(actual - expected).max() / np.ptp(expected))
    print(f"{what}: off by {error:.1e} of the range")
    assert error <= 1e-4


def run_onnx(file, inputs):
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    (port,) = session.get_inputs()
    assert port.shape[0] == "batch"
    return session.run(None, {port.name: inputs.astype(np.int32 if "int" in port.type else np.float32)})[0]


def check_traced(name, folder):
    subprocess.run([EXPORTS, name, folder], check=True)
    io = load_file(folder / "io.safetensors")
    expect_close(f"{name} in onnxruntime", run_onnx(folder / "model.onnx", io["input"].numpy()), io["output"].numpy())


def check_loads_in_timm(name, side, folder):
    for i in range(4):
        (folder / "set" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((side, side), 50).save(folder / "set" / "ab"[i % 2] / f"{i}.png")
    mezzo("train", "--model", name, "--data", folder / "set", "--max-steps", 1, "--lr", 0, "--out", folder / "run")
    mezzo("export", "--checkpoint", folder / "run", "--out", folder / "model.onnx")
    (export,) = mezzo("export", "--checkpoint", folder / "run", "--out", folder / "model.safetensors")
    if not export["python"]:
        return print(f"{name} has no counterpart")
    assert export["differences"] or side > 64
    names = {"timm": timm, "torch": torch}
    exec(export["python"], names)
    names["model"].load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    images = torch.randn(3, 3, side, side)
    expected = names["model"].eval()(images).detach().numpy()
    expect_close(f"{name} at {side} pixels in timm", run_onnx(folder / "model.onnx", images.numpy()), expected)


sizes = {"ops": 0} | {model["name"]: model["image_size"] for model in mezzo("models")}
for name in CHOSEN or sizes:
    with tempfile.TemporaryDirectory() as scratch:
        check_traced(name, Path(scratch))
    for side in (32, 70) if sizes[name] else ():
        with tempfile.TemporaryDirectory() as scratch:
            check_loads_in_timm(name, side, Path(scratch))
