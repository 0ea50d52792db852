"""Times Mezzo's matmul, LSTM and attention and PyTorch's in one run, by one method. It needs a GPU."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from compare import environment

Row = dict[str, Any]


def milliseconds(work: Callable[[], object]) -> float:
    """The median of seven trials, each a graph of enough runs to take about 5 ms."""

    def timed(run: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    work()
    runs = min(max(int(5 / timed(work)), 1), 500)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(runs):
            work()
    for _ in range(3):
        graph.replay()
    start = time.perf_counter()
    while runs < 50 and time.perf_counter() < start + 0.3:
        timed(graph.replay)
    return statistics.median(timed(graph.replay) for _ in range(7)) / runs


def draw(*shape: int, dtype: Any = torch.float16) -> Any:
    return torch.randn(*shape, device="cuda", dtype=dtype, requires_grad=True)


def matmul_ms(row: Row) -> float:
    dtype = torch.float32 if row["path"].startswith("fp32") else torch.float16
    a, b = (draw(row["size"], row["size"], dtype=dtype).detach() for _ in range(2))
    return milliseconds(lambda: a @ b)


def lstm_ms(row: Row) -> float:
    dtype = torch.float32 if row["precision"] == "fp32" else torch.float16
    layer = torch.nn.LSTM(row["hidden"], row["hidden"], batch_first=True, device="cuda", dtype=dtype)
    x, seed = (draw(row["batch"], row["steps"], row["hidden"], dtype=dtype) for _ in range(2))
    return milliseconds(lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], seed.detach()))


def attention_ms(row: Row) -> float:
    q, k, v, seed = (draw(row["batch"], row["heads"], row["length"], 64) for _ in range(4))
    mask = q.new_zeros(row["batch"], 1, 1, row["length"]) if row["mask"] == "padding" else None
    if row["mask"] == "both":
        mask = q.new_full((row["batch"], 1, row["length"], row["length"]), -torch.inf).triu(1)
    attend = torch.nn.functional.scaled_dot_product_attention
    causal = row["mask"] == "causal"
    return milliseconds(lambda: torch.autograd.grad(attend(q, k, v, mask, is_causal=causal), [q, k, v], seed.detach()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mezzo", default="mezzo", help="the program to time")
    parser.add_argument("--only", choices=["gemm", "lstm", "attention"])
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_stream(torch.cuda.Stream())

    def ours(benchmark: str) -> list[Row]:
        if args.only not in (None, benchmark):
            return []
        with tempfile.TemporaryDirectory() as cache:
            command = [args.mezzo, "bench", benchmark, "--json", "--device=cuda"]
            output = subprocess.run(command, env=environment(cache), stdout=subprocess.PIPE, check=True).stdout
        return [row for row in map(json.loads, output.splitlines()) if row["event"] == benchmark]

    def report(name: str, ms: float, peer: float) -> None:
        print(f"| {name} | {ms:.3f} | {peer:.3f} |", flush=True)

    print("| Workload | Mezzo, ms | PyTorch, ms |\n|---|--:|--:|")
    for row in ours("gemm"):
        if (row["path"], row["size"]) in [("fp16 Tensor Cores", 8192), ("fp32 own tiles", 4096)]:
            report(f"Matmul of {row['size']}, {row['path']}", row["us"] / 1e3, matmul_ms(row))
    for row in ours("lstm"):
        report(f"LSTM, batch {row['batch']}, {row['precision']}", row["ms"], lstm_ms(row))
    for row in ours("attention"):
        report(f"Attention, length {row['length']}, mask {row['mask']}", row["ms"], attention_ms(row))


if __name__ == "__main__":
    main()
