"""Records ten steps of ResNet-8 in PyTorch, in double, for pytorch_test.cc.

usage: record_pytorch.py tests/models/pytorch_trace.safetensors
"""

import sys
import zlib

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock

BATCH, SIDE, CLASSES, STEPS = 16, 12, 10, 10


def noise(name, shape):
    """Values in [-1, 1) that C++ can draw too. Images and filters are laid out channels-last."""
    state, values = zlib.crc32(name.encode()), []
    for _ in range(torch.Size(shape).numel()):
        state = (state * 1664525 + 1013904223) % 2**32
        values.append((state >> 8) / 2**23 - 1)
    flat = torch.tensor(values, dtype=torch.float64)
    return flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2) if len(shape) == 4 else flat.view(shape)


def stage(width, out):
    stride = out // width
    shortcut = nn.Sequential(nn.Conv2d(width, out, 1, 2, bias=False), nn.BatchNorm2d(out)) if stride == 2 else None
    return nn.Sequential(BasicBlock(width, out, stride, shortcut))


def resnet8():
    net = nn.Sequential()
    net.conv1, net.bn1, net.relu = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    net.layer1, net.layer2, net.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
    net.pool, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
    net.double()
    for name, weight in net.named_parameters():
        is_scale = weight.dim() == 1 and name.endswith("weight")
        weight.data.copy_(noise(name, weight.shape) / 8 + is_scale)
    return net


def train(make_optimizer, clip_norm, low_type=None):
    """Returns the losses, and each value's whole change."""
    net = resnet8().float() if low_type else resnet8()
    start = {name: tensor.clone() for name, tensor in net.state_dict().items() if tensor.is_floating_point()}
    optimizer = make_optimizer(net.parameters())
    scaler = torch.amp.GradScaler("cpu", 1024, enabled=low_type == torch.float16)
    losses = []
    for step in range(STEPS):
        images = noise(f"batch{step % 2}", (BATCH, 3, SIDE, SIDE)).to(net.fc.weight.dtype)
        with torch.autocast("cpu", low_type, enabled=bool(low_type)):
            loss = functional.cross_entropy(net(images), torch.arange(BATCH) % CLASSES, label_smoothing=0.1)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), clip_norm)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return torch.tensor(losses), {name: net.state_dict()[name] - tensor for name, tensor in start.items()}


def record(title, make_optimizer, clip_norm):
    losses, exact = train(make_optimizer, clip_norm)
    # BF16 has more bits than the test's tolerance needs.
    trace = {name: change.bfloat16().contiguous() for name, change in exact.items()} | {"losses": losses}
    # How far PyTorch's own mixed precision strays, in its worst tensor.
    for name, low_type in {"fp16": torch.float16, "bf16": torch.bfloat16}.items():
        _, rounded = train(make_optimizer, clip_norm, low_type)
        trace[f"error_in_{name}"] = max((rounded[key] - exact[key]).norm() / exact[key].norm() for key in exact).float()
    return {f"{title}/{name}": tensor for name, tensor in trace.items()}


# At ten times this rate, one rounding of noise moves PyTorch's own result by a tenth.
sgd = record("sgd", lambda weights: torch.optim.SGD(weights, 0.002, 0.9, weight_decay=5e-4, nesterov=True), torch.inf)
adamw = record("adamw", lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-4), 0.25)
save_file(sgd | adamw, sys.argv[1], {"pytorch": torch.__version__})
