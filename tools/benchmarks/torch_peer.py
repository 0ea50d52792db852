"""PyTorch's training step, doing the same work as `mezzo bench step`. Prints one JSON line.

usage: torch_peer.py MODEL BATCH eager|compiled|cpu
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock


def resnet20() -> nn.Module:
    net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
    widths = [16] * 4 + [32] * 3 + [64] * 3
    for before, after in zip(widths, widths[1:], strict=False):
        projection = nn.Sequential(nn.Conv2d(before, after, 1, stride=2, bias=False), nn.BatchNorm2d(after))
        net.append(BasicBlock(before, after) if before == after else BasicBlock(before, after, 2, projection))
    return net.extend(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)))


def resnet18() -> nn.Module:
    net = torchvision.models.resnet18(num_classes=10)
    net.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    net.maxpool = nn.Identity()
    return net


# name: (network, image side, classes)
MODELS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "resnet20": (resnet20, 32, 10),
    "resnet18": (resnet18, 32, 10),
    "resnet50": (torchvision.models.resnet50, 224, 1000),
}


class Workload:
    """FP16 AMP on a GPU, FP32 on the CPU; channels-last on both."""

    def __init__(self, model: str, batch: int, mode: str) -> None:
        build, side, classes = MODELS[model]
        self.on_gpu = mode != "cpu"
        device = "cuda" if self.on_gpu else "cpu"
        torch.backends.cudnn.benchmark = True
        net = build().to(device, memory_format=torch.channels_last)
        self.net = torch.compile(net, dynamic=False) if mode == "compiled" else net
        self.images = torch.randn(batch, 3, side, side, device=device).to(memory_format=torch.channels_last)
        self.labels = torch.randint(classes, (batch,), device=device)
        self.optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4, fused=True)
        self.scaler = torch.amp.GradScaler(enabled=self.on_gpu)

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, enabled=self.on_gpu, cache_enabled=False):
            loss = functional.cross_entropy(self.net(self.images), self.labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def median_ms(self, step: Callable[[], None]) -> float:
        """Of seven trials in which no step was skipped. Reading the scale waits for the GPU."""
        steps = 10 if self.on_gpu else 1
        times: list[float] = []
        while len(times) < 7:
            scale, start = self.scaler.get_scale(), time.perf_counter()
            for _ in range(steps):
                step()
            if self.scaler.get_scale() >= scale:
                times.append((time.perf_counter() - start) * 1e3 / steps)
        return statistics.median(times)


def measure(model: str, batch: int, mode: str) -> dict[str, float]:
    start = time.perf_counter()
    workload = Workload(model, batch, mode)
    if not workload.on_gpu:
        workload.step()
        return {"first_step_s": time.perf_counter() - start, "ms": workload.median_ms(workload.step)}

    # PyTorch can capture only what has been warmed up off the default stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        workload.step()
        torch.cuda.synchronize()
        result = {"first_step_s": time.perf_counter() - start}
        torch.cuda.reset_peak_memory_stats()
        for _ in range(4):
            workload.step()
    torch.cuda.synchronize()
    result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    if mode == "eager":
        return result | {"ms": workload.median_ms(workload.step)}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workload.step()
    return result | {"ms": workload.median_ms(graph.replay)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
