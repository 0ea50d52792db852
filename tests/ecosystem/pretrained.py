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


def check_answers(source, logits_of, prepare):
    """From the files to the probabilities, for a model that has just been saved. timm ignores ICC profiles."""
    plain = [file for file in files if "icc_profile" not in Image.open(file).info]
    logits = logits_of(torch.stack([prepare(Image.open(file).convert("RGB")) for file in plain]))
    guesses = mezzo("predict", "--checkpoint", source, "--top-k", 3, *plain)
    actual = torch.tensor(
        [[each["probability"] for each in sorted(g["top"], key=lambda t: t["index"])] for g in guesses]
    )
    error = float((actual - logits.softmax(1)).abs().max())
    print(f"{source.name}: probabilities off by {error:.1e}")
    assert error <= 0.02


def check_saved_by_timm():
    for name, arguments, data in [
        ("vit_tiny_patch16_224", {"global_pool": "avg", "img_size": (64, 96)}, {}),
        ("vit_tiny_patch16_224", {"global_pool": "avg", "fc_norm": False}, {"crop_mode": "squash"}),
        ("resnet18", {"pretrained": True}, {"crop_mode": "border", "crop_pct": 1.0}),
        ("resnet18", {"pretrained": True}, {"crop_mode": "border", "crop_pct": 0.8, "interpolation": "lanczos"}),
        ("resnet18", {"pretrained": True}, {"crop_pct": 1.15, "interpolation": "nearest"}),
    ]:
        model = timm.create_model(name, num_classes=3, **arguments).eval()
        torch.nn.init.normal_(model.get_classifier().weight, std=0.1)
        timm.models._hub.save_for_hf(model, folder / name, safe_serialization=True)
        config = json.loads((folder / name / "config.json").read_text())
        config["pretrained_cfg"] |= data
        (folder / name / "config.json").write_text(json.dumps(config))
        prepare = timm.data.create_transform(**timm.data.resolve_data_config(config["pretrained_cfg"]))
        check_answers(folder / name, model, prepare)


def check_saved_by_transformers():
    tiny = {"hidden_size": 192, "num_attention_heads": 3, "num_labels": 3}
    wrapper = transformers.TimmWrapperConfig.from_pretrained(f"timm/{TIMM[0]}", num_labels=3)
    for config in (transformers.ViTConfig(intermediate_size=768, **tiny), transformers.Dinov2Config(**tiny), wrapper):
        model = transformers.AutoModelForImageClassification.from_config(config).eval()
        for is_original in (True, False):
            saved = folder / f"{config.model_type}-{is_original}"
            model.save_pretrained(saved, max_shard_size="10MB", save_original_format=is_original)
            check_network(saved, lambda x, model=model: model(x).logits)


def check_tutorial():
    """Its lines for onnxruntime, on photographs that are turned, partly clear, or in another colour space."""
    lines = (Path(__file__).parents[2] / "docs/tutorial.md").read_text().split("```python")[1].split("```")[0]
    photo = Image.open(files[0])
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.save(folder / "turned.jpg", exif=exif)
    Image.merge("RGBA", [*photo.convert("RGB").split(), Image.linear_gradient("L").resize(photo.size)]).save(
        folder / "clear.png"
    )
    source = f"hf:timm/{TIMM[3]}"
    mezzo("export", "--checkpoint", source, "--out", folder / "flowers.onnx")
    for file in [folder / "turned.jpg", folder / "clear.png", *files]:
        names = {}
        exec(lines.replace("flowers.onnx", str(folder / "flowers.onnx")).replace("photo.jpg", str(file)), names)
        (guess,) = mezzo("predict", "--checkpoint", source, file)
        assert abs(torch.tensor(names["logits"]).softmax(0)[guess["top"][0]["index"]] - guess["probability"]) <= 0.03, (
            file
        )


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
    check_saved_by_timm()
    check_saved_by_transformers()
    check_tutorial()
