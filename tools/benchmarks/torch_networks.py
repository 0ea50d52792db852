"""The benchmark's networks in PyTorch. Each takes a batch and its labels, and returns the loss."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch_user_networks import USER_NETWORKS, from_timm, narrow
from torchvision.models.resnet import BasicBlock

VOCABULARY, PADDED_VOCABULARY, CONTEXT = 50_257, 50_304, 1024


def resnet20() -> nn.Module:
    net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
    widths = [16] * 4 + [32] * 3 + [64] * 3
    for before, after in zip(widths, widths[1:], strict=False):
        projection = nn.Sequential(nn.Conv2d(before, after, 1, stride=2, bias=False), nn.BatchNorm2d(after))
        net.append(BasicBlock(before, after) if before == after else BasicBlock(before, after, 2, projection))
    return net.extend(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)))


def resnet18_for_small_images() -> nn.Module:
    net = torchvision.models.resnet18(num_classes=10)
    net.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    net.maxpool = nn.Identity()
    return net


class WithLoss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net.to(memory_format=torch.channels_last)

    def forward(self, inputs: Any, targets: Any) -> Any:
        loss = functional.mse_loss if targets.is_floating_point() else functional.cross_entropy
        return loss(self.net(inputs), targets)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Any) -> Any:
        q, k, v = (part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    """The vocabulary is padded, and the loss is inside, so that the compiler can fuse it."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(PADDED_VOCABULARY, width) * 0.02)
        self.places = nn.Parameter(torch.randn(CONTEXT, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))
        # A module, so that torchao can replace it.
        self.head = nn.Linear(width, PADDED_VOCABULARY, bias=False, device="meta")
        self.head.weight = self.words

    def forward(self, ids: Any, labels: Any) -> Any:
        stream = narrow(functional.embedding(ids, self.words) + self.places[: ids.shape[1]])
        return functional.cross_entropy(self.head(self.blocks(stream)).flatten(0, 1), labels.flatten())


CLASSIFIERS: dict[str, Callable[[], nn.Module]] = {
    "resnet20": resnet20,
    "resnet18": torchvision.models.resnet18,
    "resnet50": torchvision.models.resnet50,
    "vit_small": lambda: from_timm("vit_small_patch16_224"),
    "vit_base": lambda: from_timm("vit_base_patch16_224"),
    "convnext_tiny": lambda: from_timm("convnext_tiny"),
    "efficientnet_b0": lambda: from_timm("efficientnet_b0"),
    "mobilenetv3_large": lambda: from_timm("mobilenetv3_large_100"),
}
# name: (width, depth)
LANGUAGE_MODELS = {"gpt2": (768, 12), "gpt2_medium": (1024, 24), "gpt2_large": (1280, 36)}


class Logits(nn.Module):
    """Of one of transformers' classifiers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any) -> Any:
        return self.model(ids).logits


def published(name: str, batch: int, as_peer: bool = False) -> tuple[nn.Module, Any]:
    """A classifier as its users have it, with a batch: transformers' bert or llama, resnet20, or any of timm's."""
    import timm
    import transformers

    if name == "bert":
        bert = transformers.BertForSequenceClassification(transformers.BertConfig())
        return Logits(bert), torch.randint(1, 30_000, (batch, 256))
    if name == "llama":
        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
        config = transformers.LlamaConfig(num_key_value_heads=4, pad_token_id=0, use_cache=False, **sizes)
        return Logits(transformers.LlamaForSequenceClassification(config)), torch.randint(1, 30_000, (batch, 1024))
    if name == "resnet20":
        return resnet20(), torch.randn(batch, 3, 32, 32)
    net = from_timm(name) if as_peer else timm.create_model(name)
    return net, torch.randn(batch, *timm.data.resolve_model_data_config(net)["input_size"])


def build(name: str, batch: int, size: int, device: str) -> tuple[nn.Module, Any, Any]:
    """With a batch of random data. `size` is an image's side, or a row's length."""
    if name.startswith("onnx/"):
        net, inputs = published(name.removeprefix("onnx/"), batch, as_peer=True)
        inputs = inputs.to(device, memory_format=torch.channels_last if inputs.ndim == 4 else torch.preserve_format)
        return WithLoss(net).to(device), inputs, torch.zeros(batch, dtype=torch.long, device=device)
    if name in USER_NETWORKS:
        with torch.device(device):
            net, inputs, targets = USER_NETWORKS[name](batch)
        return WithLoss(net).to(device), inputs, targets
    if name in LANGUAGE_MODELS:
        ids, labels = torch.randint(VOCABULARY, (2, batch, size), device=device)
        return Gpt2(*LANGUAGE_MODELS[name]).to(device), ids, labels
    images = torch.randn(batch, 3, size, size, device=device).to(memory_format=torch.channels_last)
    is_small = size <= 64
    net = resnet18_for_small_images() if name == "resnet18" and is_small else CLASSIFIERS[name]()
    return WithLoss(net).to(device), images, torch.randint(10 if is_small else 1000, (batch,), device=device)
