"""Holds Mezzo's files against the real PyTorch, torchvision, onnxruntime and TensorBoard. `make ecosystem` runs it.

It needs those, and onnx, safetensors and huggingface_hub, through which it downloads two of timm's models.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.transforms import v2

MEZZO, LOGITS = sys.argv[1:]
PREPROCESS = v2.Compose(
    [
        v2.Resize(256),
        v2.CenterCrop(224),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def mezzo(*arguments):
    run = subprocess.run([MEZZO, *map(str, arguments), "--json"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def expect_close(what, actual, expected, tolerance):
    error = np.abs(np.asarray(actual) - np.asarray(expected)).max()
    print(f"{what}: off by at most {error:.1e}")
    assert error <= tolerance


def torchvision_model(name, weights):
    state = load_file(weights)
    model = torchvision.models.get_model(name, num_classes=len(state["fc.bias"]))
    model.load_state_dict(state, strict=True)
    return model.eval()


def check_pretrained(name, folder):
    # Without its config.json, it gets torchvision's preprocessing.
    weights = shutil.copy(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"), folder / f"{name}.safetensors")
    images = torch.randn(3, 3, 224, 224)
    expected = torchvision_model(name, weights)(images)
    save_file({"images": images}, folder / "io")
    subprocess.run([LOGITS, name, weights, folder / "io"], check=True)
    expect_close(f"{name}, Mezzo's logits", load_file(folder / "io")["logits"], expected, 1e-3)

    mezzo("export", "--checkpoint", weights, "--out", folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for batch in (1, 3):
        actual = session.run(["logits"], {"images": images[:batch].numpy()})[0]
        expect_close(f"{name}, onnxruntime's logits for {batch}", actual, expected[:batch], 1e-3)
    return weights


def check_fine_tuned(weights, folder):
    files = [folder / "photos" / "abc"[i % 3] / f"{i}.jpg" for i in range(12)]
    for i, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        blotches = torch.randint(256, (20, 30, 3), dtype=torch.uint8).numpy()
        Image.fromarray(blotches).resize((300 + 31 * i, 500 - 17 * i)).save(file)
    run = folder / "run"
    # Some of these are long, and would stay whole by default.
    data = ["--data", folder / "photos", "--fit", "crop"]
    mezzo("train", "--init", weights, *data, "--batch-size", 4, "--epochs", 2, "--out", run)
    mezzo("train", "--resume", "--epochs", 3, "--out", run)

    mezzo("export", "--checkpoint", run / "last.safetensors", "--out", folder / "model.safetensors")
    model = torchvision_model("resnet18", folder / "model.safetensors")
    expected = model(torch.stack([PREPROCESS(Image.open(file)) for file in files])).softmax(1)
    guesses = mezzo("predict", "--checkpoint", folder / "model.safetensors", *files)
    chosen = [row["abc".index(guess["class"])] for row, guess in zip(expected, guesses, strict=True)]
    expect_close("predict's probabilities", [guess["probability"] for guess in guesses], chosen, 0.01)

    board = EventAccumulator(str(run)).Reload()
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    tags = {f"train/{key}": ("progress", key) for key in ("loss", "lr", "loss_scale", "skipped_steps", "images_per_s")}
    tags |= {"validation/accuracy": ("epoch", "top1"), "validation/loss": ("epoch", "validation_loss")}
    for tag, (event, key) in tags.items():
        logged = np.array([(line["steps"], line[key]) for line in lines if line["event"] == event], dtype=np.float32)
        assert np.array_equal([(point.step, point.value) for point in board.Scalars(tag)], logged, equal_nan=True), tag
    print(f"TensorBoard reads {len(tags)} curves, equal to metrics.jsonl")


with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
    torch.manual_seed(0)
    check_pretrained("resnet50", Path(scratch))
    check_fine_tuned(check_pretrained("resnet18", Path(scratch)), Path(scratch))
