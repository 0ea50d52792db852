"""Times `mezzo bench step` and PyTorch in one run, and prints the table. Run it with a Python that has PyTorch."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# name: (batch, image side)
WORKLOADS = {"resnet50": (256, 224), "resnet18": (512, 32), "resnet20": (128, 32)}
PEERS = {"eager": "PyTorch AMP, eager", "compiled": "PyTorch AMP, compiled, CUDA graph", "cpu": "PyTorch FP32"}


def environment(cache: str) -> dict[str, str]:
    """Both sides get PyTorch's cuDNN, every core, and empty caches."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit(f"{sys.executable} has no PyTorch; install torch and torchvision")
    cudnn = Path(torch.origin).parents[1] / "nvidia/cudnn/lib"
    threads = str(len(os.sched_getaffinity(0)))
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(cudnn), os.environ.get("LD_LIBRARY_PATH")])),
        "MEZZO_CACHE_DIR": cache,
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "MEZZO_THREADS": threads,
        "OMP_NUM_THREADS": threads,
    }


def run(command: list[str], env: dict[str, str]) -> dict[str, float]:
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    result: dict[str, float] = json.loads(output.splitlines()[-1])
    return result


def compare(mezzo: str, model: str, peers: list[str], env: dict[str, str]) -> None:
    batch, side = WORKLOADS[model]
    on_cpu = peers == ["cpu"]
    ours = [mezzo, "bench", "step", "--json", f"--model={model}", f"--batch-size={batch}", f"--image-size={side}"]
    ours.append("--device=cpu" if on_cpu else "--device=cuda")
    results = {"Mezzo": run(ours, env)}
    if not on_cpu:
        results["Mezzo, cached plans"] = run(ours, env)
        results["Mezzo, deterministic"] = run([*ours, "--deterministic"], env)
    for peer in peers:
        script = str(Path(__file__).with_name("torch_peer.py"))
        results[PEERS[peer]] = run([sys.executable, script, model, str(batch), peer], env)
    for name, result in results.items():
        ms = result["ms"]
        peak = f"{result['peak_gib']:.2f}" if "peak_gib" in result else ""
        cells = [f"{ms:.3f}", f"{batch / ms * 1e3:,.0f}", f"{ms / results['Mezzo']['ms']:.2f}", peak]
        print(f"| {model}, batch {batch} | {name} | {' | '.join(cells)} | {result['first_step_s']:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mezzo", default="mezzo", help="the program to time")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS)
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--cpu", action="store_true", help="compare the CPU back ends")
    args = parser.parse_args()
    peers = ["cpu"] if args.cpu else ["eager"] if args.quick else ["eager", "compiled"]
    with tempfile.TemporaryDirectory() as cache:
        env = environment(cache)
        print("| Workload | Run by | ms a step | Images/s | Time over Mezzo's | Peak GiB | First step, s |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for model in args.models or (["resnet20"] if args.cpu else WORKLOADS):
            compare(args.mezzo, model, peers, env)


if __name__ == "__main__":
    main()
