"""Holds published weights and their preprocessing against timm and transformers.   usage: pretrained.py MEZZO [PHOTOS]

Without a folder of photographs it makes some.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

TIMM = [
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "convnext_tiny.fb_in1k",
    "vit_base_patch16_224.augreg2_in21k_ft_in1k",
]


def mezzo(*arguments, code=0):
    run = subprocess.run([sys.argv[1], *map(str, arguments), "--json"], capture_output=True, text=True)
    assert run.returncode == code, run.stderr
    return run.stderr if code else [json.loads(line) for line in run.stdout.splitlines()]


def check_network(source, network, side=224):
    """On the same input, by way of an export."""
    mezzo("export", "--checkpoint", source, "--image-size", side, "--out", folder / "model.onnx")
    images = torch.randn(2, 3, side, side)
    expected = network(images)
    actual = torch.tensor(onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": images.numpy()})[0])
    error = float((actual - expected).abs().max() / (expected.max() - expected.min()))
    print(f"{source} at {side}: logits off by {error:.1e} of their range")
    assert error <= 1e-4


def check_features(source, features_of, prepare):
    """From the files on. Pillow rounds between its two passes, and transformers may crop a pixel further on."""
    guesses = mezzo("predict", "--checkpoint", source, "--features", folder / "features.safetensors", *files)
    expected = features_of(torch.stack([prepare(Image.open(file).convert("RGB")) for file in files]))
    cosines = torch.cosine_similarity(load_file(folder / "features.safetensors")["features"], expected)
    print(f"{source}: the features' cosine is {cosines.median():.5f} in the median, at least {cosines.min():.4f}")
    assert cosines.median() >= 0.995
    return guesses


def check_timm(name):
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    check_network(f"hf:timm/{name}", model)
    check_features(f"hf:timm/{name}", lambda x: model.forward_head(model.forward_features(x), pre_logits=True), prepare)


def check_transformers(name, features_of):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    is_headless = "dinov2" in name
    model = (transformers.AutoModel if is_headless else transformers.AutoModelForImageClassification).from_pretrained(
        name
    )
    guesses = check_features(
        f"hf:{name}",
        lambda x: features_of(model.base_model(x)),
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
    )
    if not is_headless:
        check_network(f"hf:{name}", lambda x: model(x).logits)
        assert guesses[0]["class"] == model.config.id2label[guesses[0]["top"][0]["index"]]


def check_other_files():
    timm.models._hub.save_for_hf(timm.create_model("resnetblur18"), folder / "blur", safe_serialization=True)
    assert "resnetblur18" in mezzo("predict", "--checkpoint", folder / "blur", files[0], code=2)

    model = timm.create_model(TIMM[0], pretrained=True).eval()
    torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(model).state_dict()}, folder / "it's.pth")
    advice = mezzo("predict", "--checkpoint", folder / "it's.pth", files[0], code=2)
    subprocess.run(sys.executable + advice.split("with: python")[1], shell=True, check=True)
    check_network(folder / "it's.safetensors", model)


with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
    folder = Path(scratch)
    torch.manual_seed(0)
    files = sorted(Path(sys.argv[2]).rglob("*.jpg"))[::20] if len(sys.argv) > 2 else []
    for i in range(0 if files else 8):
        files.append(folder / f"{i}.jpg")
        Image.fromarray(torch.randint(256, (9, 12, 3), dtype=torch.uint8).numpy()).resize(
            (300 + 31 * i, 500 - 17 * i)
        ).save(files[-1])
    for name in TIMM:
        check_timm(name)
    for side in (160, 288):
        check_network(f"hf:timm/{TIMM[-1]}", timm.create_model(TIMM[-1], pretrained=True, img_size=side).eval(), side)
    check_transformers("microsoft/resnet-50", lambda outputs: outputs.pooler_output.flatten(1))
    for name in ("google/vit-base-patch16-224", "facebook/dinov2-small"):
        check_transformers(name, lambda outputs: outputs.last_hidden_state[:, 0])
    check_other_files()
