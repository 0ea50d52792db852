"""The twins of the networks in networks/. Transformers keep their residual stream in 16 bits, as Mezzo's do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def narrow(x: Any) -> Any:
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def split_heads(x: Any) -> Any:
    return x.unflatten(2, (-1, 64)).transpose(1, 2)


def join_heads(x: Any) -> Any:
    return x.transpose(1, 2).flatten(2)


def upsampled(x: Any) -> Any:
    return narrow(functional.interpolate(x, scale_factor=2))


class Lambda(nn.Module):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any) -> Any:
        return self.function(x)


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False)
        self.low = rank and nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False))

    def forward(self, x: Any) -> Any:
        return self.base(x) + self.low(x) * 0.5 if self.low else self.base(x)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, shared: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        sizes = (width, width, shared * 64, shared * 64, hidden, hidden)
        self.q, self.o, self.k, self.v, self.gate, self.up = (Projection(width, size, rank) for size in sizes)
        self.down = Projection(hidden, width, rank)

    def forward(self, x: Any, cos: Any, sin: Any) -> Any:
        def rotate(t: Any) -> Any:
            return t * cos + torch.cat([-t[..., 32:], t[..., :32]], 3) * sin

        h = narrow(self.norm1(x.float()))
        q, k, v = (split_heads(layer(h)) for layer in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.o(join_heads(mixed))
        h = narrow(self.norm2(x.float()))
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    """With a rank, LoRA's matrices are all that trains, and the others are kept in 16 bits."""

    def __init__(self, sizes: tuple[int, int, int, int, int, int], half: torch.dtype, rank: int = 0) -> None:
        super().__init__()
        width, depth, shared, hidden, vocabulary, length = sizes
        self.words, self.norm = nn.Parameter(torch.randn(vocabulary, width) * 0.02), nn.RMSNorm(width, 1e-6)
        self.blocks = nn.ModuleList(LlamaBlock(width, shared, hidden, rank) for _ in range(depth))
        angles = torch.arange(length)[:, None] * 1e4 ** -(torch.arange(64) % 32 / 32)
        self.cos, self.sin = angles.cos().to(half), angles.sin().to(half)
        for name, parameter in self.named_parameters():
            if rank and ".low." not in name:
                parameter.requires_grad_(False)
                parameter.data = parameter.data.to(half) if parameter.ndim > 1 else parameter.data

    def forward(self, ids: Any) -> Any:
        x = narrow(functional.embedding(ids, self.words))
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return functional.linear(self.norm(x.float()), self.words).flatten(0, 1)


class BertBlock(nn.Module):
    def __init__(self, mask: Any) -> None:
        super().__init__()
        self.mask, self.norm1, self.norm2 = mask, nn.LayerNorm(768), nn.LayerNorm(768)
        self.q, self.k, self.v, self.o = (nn.Linear(768, 768) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768), nn.Dropout(0.1))

    def forward(self, x: Any) -> Any:
        x = narrow(x)
        q, k, v = (split_heads(layer(x)) for layer in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, self.mask, 0.1)
        x = narrow(self.norm1(x + functional.dropout(self.o(join_heads(mixed)), 0.1)))
        return self.norm2(x + self.mlp(x))


def bert(batch: int) -> nn.Module:
    mask = (torch.arange(256) < 256 - torch.arange(batch)[:, None] * 37 % 128)[:, None, None]
    blocks = (BertBlock(mask) for _ in range(12))
    first = Lambda(lambda x: x[:, 0])
    return nn.Sequential(
        nn.Embedding(30522, 768), nn.LayerNorm(768), nn.Dropout(0.1), *blocks, first, nn.Linear(768, 2)
    )


def unet_part(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class UnetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, time: Any) -> None:
        super().__init__()
        self.time, self.first, self.second = time, unet_part(inputs, outputs), unet_part(outputs, outputs)
        self.shift = nn.Linear(512, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Any) -> Any:
        return self.skip(x) + self.second(self.first(x) + self.shift(functional.silu(self.time))[:, :, None, None])


class Unet(nn.Module):
    def __init__(self, batch: int) -> None:
        super().__init__()
        time = torch.randn(batch, 512)

        def stages(*sizes: tuple[int, int]) -> nn.Module:
            return nn.ModuleList(nn.Sequential(UnetBlock(a, b, time), UnetBlock(b, b, time)) for a, b in sizes)

        self.stem, self.head = nn.Conv2d(3, 128, 3, padding=1), unet_part(128, 3)
        self.down, self.up = stages((128, 128), (128, 256), (256, 256)), stages((512, 256), (512, 256), (384, 128))
        self.shrink = nn.ModuleList(nn.Conv2d(w, w, 3, 2, 1) for w in (128, 256, 256))

    def forward(self, x: Any) -> Any:
        x, kept = self.stem(x), []
        for down, shrink in zip(self.down, self.shrink, strict=True):
            kept.append(down(x))
            x = shrink(kept[-1])
        for up in self.up:
            x = up(torch.cat([upsampled(x), kept.pop()], 1))
        return self.head(x)


class DitBlock(nn.Module):
    def __init__(self, time: Any) -> None:
        super().__init__()
        self.time, self.modulation = time, nn.Linear(384, 6 * 384)
        self.qkv, self.out = nn.Linear(384, 3 * 384), nn.Linear(384, 384)
        self.mlp = nn.Sequential(nn.Linear(384, 1536), nn.GELU("tanh"), nn.Linear(1536, 384))

    def forward(self, x: Any) -> Any:
        part = self.modulation(functional.silu(self.time))[:, None].chunk(6, 2)
        q, k, v = map(split_heads, self.qkv(functional.layer_norm(x, [384]) * (part[1] + 1) + part[0]).chunk(3, 2))
        x = x + part[2] * self.out(join_heads(functional.scaled_dot_product_attention(q, k, v)))
        return x + part[5] * self.mlp(functional.layer_norm(x, [384]) * (part[4] + 1) + part[3])


def dit(batch: int) -> nn.Module:
    time = torch.randn(batch, 384)
    return nn.Sequential(
        nn.Linear(16, 384), *(DitBlock(time) for _ in range(12)), nn.LayerNorm(384), nn.Linear(384, 16)
    )


class HandNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(512))

    def forward(self, x: Any) -> Any:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain


class HandBlock(nn.Module):
    def __init__(self, mask: Any) -> None:
        super().__init__()
        self.mask, self.out, self.down = mask, nn.Linear(512, 512), nn.Linear(1024, 512)
        self.qkv, self.up = (nn.Sequential(HandNorm(), nn.Linear(512, size)) for size in (1536, 2048))

    def forward(self, x: Any) -> Any:
        q, k, v = map(split_heads, self.qkv(x).chunk(3, 2))
        x = x + self.out(join_heads((q @ k.transpose(2, 3) / 8 + self.mask).softmax(-1) @ v))
        gate, up = self.up(x).chunk(2, 2)
        return x + self.down(gate * 0.5 * (torch.tanh((gate + gate * gate * gate * 0.044715) * 0.7978846) + 1) * up)


def by_hand() -> nn.Module:
    mask = torch.full((256, 256), -torch.inf).triu(1).half()
    blocks = (HandBlock(mask) for _ in range(6))
    return nn.Sequential(
        nn.Embedding(4096, 512), Lambda(narrow), *blocks, HandNorm(), nn.Linear(512, 4096), nn.Flatten(0, 1)
    )


def autoencoder() -> nn.Module:
    def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.LeakyReLU(0.2))

    down = (nn.Sequential(conv(w, 2 * w, 2), conv(2 * w, 2 * w)) for w in (32, 64, 128))
    up = (nn.Sequential(conv(2 * w, w), Lambda(upsampled), conv(w, w)) for w in (128, 64, 32))
    return nn.Sequential(conv(3, 32), *down, *up, nn.Conv2d(32, 3, 3, padding=1), nn.Tanh())


def conv_unit(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class InceptionBlock(nn.Module):
    def __init__(self, inputs: int, w: int) -> None:
        super().__init__()
        self.one = conv_unit(inputs, 2 * w, 1)
        self.three = nn.Sequential(conv_unit(inputs, 3 * w, 1), conv_unit(3 * w, 4 * w, 3))
        self.five = nn.Sequential(conv_unit(inputs, w // 2, 1), conv_unit(w // 2, w, 5))
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), conv_unit(inputs, w, 1))

    def forward(self, x: Any) -> Any:
        return torch.cat([self.one(x), self.three(x), self.five(x), self.pooled(x)], 1)


def inception() -> nn.Module:
    net = nn.Sequential(conv_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), conv_unit(64, 192, 3))
    for inputs, w in ((192, 32), (256, 64), (512, 128)):
        net.append(nn.Sequential(nn.MaxPool2d(3, 2, 1), InceptionBlock(inputs, w), InceptionBlock(8 * w, w)))
    return net.extend(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 1000)))


def from_timm(name: str) -> nn.Module:
    """A layer norm gives FP32 under autocast, so one that the stream starts from is narrowed."""
    import timm

    with torch.device("cpu"):
        net = timm.create_model(name)
    if name.startswith(("vit", "deit")):
        net.blocks.insert(0, Lambda(narrow))
    if name.startswith("swin"):
        net.layers.insert(0, Lambda(narrow))
    return net


def images(batch: int, side: int) -> Any:
    return torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)


def classifier(net: nn.Module, batch: int) -> tuple[nn.Module, Any, Any]:
    return net, images(batch, 224), torch.randint(1000, (batch,))


def language_model(net: nn.Module, batch: int, length: int, vocabulary: int) -> tuple[nn.Module, Any, Any]:
    return net, torch.randint(vocabulary, (batch, length)), torch.randint(vocabulary, (batch * length,))


# width, depth, shared heads, hidden, vocabulary, length
SMALL_LLAMA, LARGE_LLAMA = (768, 12, 4, 2048, 32_000, 1024), (2048, 16, 8, 8192, 128_256, 2048)
# From a batch's size to the network, its inputs and its targets.
USER_NETWORKS: dict[str, Callable[[int], tuple[nn.Module, Any, Any]]] = {
    "llama_small": lambda n: language_model(Llama(SMALL_LLAMA, torch.float16), n, 1024, 32_000),
    "llama_1b": lambda n: language_model(Llama(LARGE_LLAMA, torch.bfloat16), n, 2048, 128_256),
    "llama_1b_lora": lambda n: language_model(Llama(LARGE_LLAMA, torch.bfloat16, 16), n, 2048, 128_256),
    "bert": lambda n: (bert(n), torch.randint(30522, (n, 256)), torch.randint(2, (n,))),
    "unet": lambda n: (Unet(n), images(n, 64), images(n, 64)),
    "densenet121": lambda n: classifier(from_timm("densenet121"), n),
    "swin_tiny": lambda n: classifier(from_timm("swin_tiny_patch4_window7_224"), n),
    "mixer": lambda n: classifier(from_timm("mixer_s16_224"), n),
    "dit": lambda n: (dit(n), torch.randn(n, 256, 16), torch.randn(n, 256, 16)),
    "by_hand": lambda n: language_model(by_hand(), n, 256, 4096),
    "autoencoder": lambda n: (autoencoder(), images(n, 128), images(n, 128)),
    "inception": lambda n: classifier(inception(), n),
}
