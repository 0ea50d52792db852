"""Holds the logits and gradients of ViT, ConvNeXt and GPT-2, on published weights, against their own libraries."""

import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import GPT2LMHeadModel


def error_of(actual, expected):
    return float((actual - expected).abs().max() / (expected.max() - expected.min()))


def check(name, repository, logits, inputs, labels, parameters):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "io")
        save_file({"inputs": inputs.float(), "labels": labels.float()}, file)
        subprocess.run([sys.argv[1], name, hf_hub_download(repository, "model.safetensors"), file], check=True)
        ours = load_file(file)
    functional.cross_entropy(logits.flatten(0, -2), labels.flatten()).backward()
    of_logits = error_of(ours["logits"], logits.detach())
    assert set(ours) - {"inputs", "labels", "logits"} == set(parameters)
    # transformers keeps GPT-2's matrices as [in, out].
    turned = {key: ours[key].T if key.startswith("h.") and ours[key].dim() == 2 else ours[key] for key in parameters}
    of_gradients = [error_of(turned[key], parameter.grad) for key, parameter in parameters.items()]
    print(
        f"{name}: logits off by {of_logits:.1e} of their range, {len(parameters)} gradients by {max(of_gradients):.1e}"
    )
    assert of_logits <= 1e-4
    assert all(error <= 1e-3 for error in of_gradients)


torch.manual_seed(0)
for name, theirs in {
    "vit_base": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "convnext_tiny": "convnext_tiny.fb_in1k",
}.items():
    model = timm.create_model(theirs, pretrained=True).eval()
    images = torch.randn(2, 3, 224, 224)
    check(name, f"timm/{theirs}", model(images), images, torch.tensor([3, 500]), dict(model.named_parameters()))

model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
ids, labels = torch.randint(50_257, (2, 2, 37))
check("gpt2", "openai-community/gpt2", model(ids).logits, ids, labels, dict(model.transformer.named_parameters()))
