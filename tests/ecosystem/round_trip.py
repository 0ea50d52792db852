"""Takes models from PyTorch through `mezzo train` and back, and runs files of other exporters against onnxruntime.

usage: round_trip.py MEZZO IMPORTED
"""

import logging
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_weights


def require_close(name, actual, expected):
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"{name}: off by {error:.1e} of its range")
    if not error < 1e-4:
        sys.exit("that is too far")


def with_onnxruntime(file, inputs):
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {port.name: each for port, each in zip(session.get_inputs(), inputs, strict=True)})[0]


def check_round_trip(folder, name, exporting, **settings):
    model = timm.create_model(name, drop_path_rate=0.1, drop_rate=0.1, **settings).train()
    torch.onnx.export(model, (torch.randn(2, 3, 32, 32),), folder / "net.onnx", verbose=False, **exporting)
    run = tempfile.mkdtemp(dir=folder)
    commands = [["train", "--model", folder / "net.onnx", "--max-steps", "8", "--batch-size", "8", "--out", run]]
    commands += [["export", "--checkpoint", run, "--out", f"{run}/out.{kind}"] for kind in ("onnx", "safetensors")]
    for command in commands:
        subprocess.run([sys.argv[1], *command], check=True, capture_output=True)
    trained = timm.create_model(name, num_classes=10, **settings).eval()
    trained.load_state_dict(load_weights(f"{run}/out.safetensors"), strict=True)
    onnx.checker.check_model(f"{run}/out.onnx", full_check=True)
    images = torch.randn(3, 3, 32, 32)
    require_close(name, with_onnxruntime(f"{run}/out.onnx", [images.numpy()]), trained(images).detach().numpy())


def check_file(folder, file, inputs):
    save_file({f"input/{i}": each for i, each in enumerate(inputs)}, folder / "in")
    subprocess.run([sys.argv[2], file, folder / "in", folder / "out"], check=True)
    require_close(Path(file).name, load_file(folder / "out")["output/0"], with_onnxruntime(file, inputs))


class Assorted(torch.nn.Module):
    """What files from the wild add to the usual ops."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.images = nn.Sequential(
            nn.ConvTranspose2d(3, 4, 3, 2, 1, 1),
            nn.InstanceNorm2d(4, affine=True),
            nn.PReLU(4),
            nn.ReflectionPad2d(1),
            nn.GroupNorm(2, 4),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.PixelShuffle(2),
            nn.GELU(),
        )
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 8, batch_first=True)

    def forward(self, x):
        sampled = torch.nn.functional.grid_sample(
            self.images(x), x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False
        )
        first, second = self.gru(self.lstm(sampled[:, 0])[0])[0].split(4, -1)
        return torch.einsum("bij,bkj->bik", first, second.flip(1)).topk(3).values.cumsum(1)


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.manual_seed(0)
    newer = {"opset_version": 23, "optimize": False, "dynamic_shapes": ({0: torch.export.Dim("batch")},)}
    older = {
        "dynamo": False,
        "opset_version": 14,
        "training": torch.onnx.TrainingMode.TRAINING,
        "do_constant_folding": False,
        "input_names": ["x"],
        "dynamic_axes": {"x": {0: "batch"}},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for exporting in (newer, older):
            check_round_trip(folder, "resnet10t", exporting)
        check_round_trip(
            folder,
            "swin_tiny_patch4_window7_224",
            newer,
            img_size=32,
            window_size=2,
            embed_dim=24,
            depths=(2, 2),
            num_heads=(2, 4),
        )
        images = torch.randn(2, 3, 8, 8)
        for opset, dynamo in ((16, False), (20, True)):
            torch.onnx.export(
                Assorted().eval(),
                (images,),
                folder / f"opset{opset}.onnx",
                opset_version=opset,
                dynamo=dynamo,
                verbose=False,
            )
            check_file(folder, folder / f"opset{opset}.onnx", [images.numpy()])
        ids = np.random.default_rng(0).integers(1000, 9000, (2, 9))
        check_file(
            folder,
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            [ids, (np.arange(9) < [[9], [5]]).astype(np.int64), ids * 0],
        )


if __name__ == "__main__":
    main()
