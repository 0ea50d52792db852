"""PyTorch's training step, doing the same work as `mezzo bench step`. Prints one JSON line.

usage: torch_peer.py MODEL BATCH SIZE eager|compiled|fp8|cpu LOCK

Several may compile side by side. Each holds the file LOCK while it uses the GPU for anything that is timed. Once it has
compiled it prints a line, and waits for its standard input to end.
"""

import contextlib
import fcntl
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch_networks import build


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with open(sys.argv[5], "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()


def multiply_in_fp8(net: torch.nn.Module) -> None:
    """In the layers that Mezzo picks. torchao's default has one scale for each tensor, as Mezzo has."""
    from torchao.float8 import convert_to_float8_training

    def gains(layer: torch.nn.Linear, _name: str) -> bool:
        inputs, outputs = layer.in_features, layer.out_features
        return bool(inputs * outputs >= 2**20 and inputs % 16 == outputs % 16 == 0)

    convert_to_float8_training(net, module_filter_fn=gains)


class Workload:
    """AMP on a GPU, in BF16 for the 1B models and else in FP16; FP32 on the CPU; channels-last on both."""

    def __init__(self, model: str, batch: int, size: int, mode: str) -> None:
        self.on_gpu = mode != "cpu"
        self.half = torch.bfloat16 if model.startswith("llama_1b") else torch.float16
        torch.backends.cudnn.benchmark = True
        net, self.inputs, self.labels = build(model, batch, size, "cuda" if self.on_gpu else "cpu")
        if mode == "fp8":
            multiply_in_fp8(net)
        self.net = net
        trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
        self.optimizer = (
            torch.optim.SGD(trained, lr=0.01, momentum=0.9, weight_decay=5e-4, fused=True)
            if model.startswith("resnet")
            else torch.optim.AdamW(trained, lr=1e-4, fused=True, capturable=self.on_gpu)
        )
        self.scaler = torch.amp.GradScaler(
            init_scale=65536 if model.startswith("resnet") else 1024, enabled=self.on_gpu and self.half == torch.float16
        )

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", self.half, enabled=self.on_gpu, cache_enabled=False):
            loss = self.net(self.inputs, self.labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def release_memory(self) -> None:
        self.optimizer.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def median_ms(self, step: Callable[[], None]) -> float:
        """Of seven trials in which no step was skipped."""
        steps = 10 if self.on_gpu else 1
        times: list[float] = []
        while len(times) < 7:
            scale, start = self.scaler.get_scale(), time.perf_counter()
            for _ in range(steps):
                step()
            if self.on_gpu:
                torch.cuda.synchronize()
            if self.scaler.get_scale() >= scale:
                times.append((time.perf_counter() - start) * 1e3 / steps)
        return statistics.median(times)


def compile_beside_others(workload: Workload) -> float:
    """Returns the seconds that the first compiled step took."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    with alone():  # cuDNN picks its kernels here
        workload.step()
        workload.release_memory()
    start = time.perf_counter()
    workload.net = torch.compile(workload.net, dynamic=False)
    untimed = CachingAutotuner.benchmark_all_configs
    CachingAutotuner.benchmark_all_configs = alone()(untimed)
    workload.step()
    workload.release_memory()
    CachingAutotuner.benchmark_all_configs = untimed
    return time.perf_counter() - start


def measure(model: str, batch: int, size: int, mode: str) -> dict[str, float]:
    start = time.perf_counter()
    workload = Workload(model, batch, size, mode)
    # PyTorch can capture only what has been warmed up off the default stream.
    with torch.cuda.stream(torch.cuda.Stream() if workload.on_gpu else None):
        if mode in ("compiled", "fp8"):
            result = {"first_step_s": compile_beside_others(workload)}
        else:
            workload.step()
            result = {"first_step_s": time.perf_counter() - start}
        print("ready", flush=True)
        sys.stdin.read()
        if not workload.on_gpu:
            return result | {"ms": workload.median_ms(workload.step)}
        torch.cuda.reset_peak_memory_stats()
        for _ in range(4):
            workload.step()
    torch.cuda.synchronize()
    result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    if mode == "eager":
        return result | {"ms": workload.median_ms(workload.step)}
    workload.release_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workload.step()
    return result | {"ms": workload.median_ms(graph.replay)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])))
