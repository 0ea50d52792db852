"""Times `mezzo bench step` and PyTorch in one run, and prints the table. Run it with a Python that has PyTorch."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# name: (batch, image side or row length)
WORKLOADS = {
    "resnet50": (256, 224),
    "resnet18": (512, 32),
    "resnet20": (128, 32),
    "gpt2": (16, 1024),
    "vit_base": (128, 224),
    "convnext_tiny": (128, 224),
    "efficientnet_b0": (256, 224),
    "mobilenetv3_large": (256, 224),
    "gpt2_medium": (12, 512),
    "vit_small": (200, 160),
}
# Timed only by name, as few GPUs have the memory.
LARGE_WORKLOADS = {"gpt2_large": (8, 1024)}
CPU_WORKLOADS = {
    "resnet20": (128, 32),
    "resnet18": (32, 224),
    "vit_small": (8, 224),
    "convnext_tiny": (8, 224),
    "efficientnet_b0": (16, 224),
    "mobilenetv3_large": (32, 224),
}
# The same sizes, for own_transformer.cc.
OWN_FORMS = {
    "gpt2": "tokens 768 12",
    "gpt2_medium": "tokens 1024 24",
    "vit_base": "images 768 12",
    "vit_small": "images 384 12",
}
VARIANTS = {
    "cached": [],
    "bf16": ["--precision=bf16"],
    "fp8": ["--precision=fp8"],
    "recompute": ["--recompute"],
    "deterministic": ["--deterministic"],
}
PEERS = {
    "eager": "PyTorch AMP, eager",
    "compiled": "PyTorch AMP, compiled, CUDA graph",
    "fp8": "PyTorch AMP with torchao's FP8, compiled, CUDA graph",
    "cpu": "PyTorch FP32",
}


def environment(cache: str) -> dict[str, str]:
    """Both sides get PyTorch's cuDNN, every core, and empty caches."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit(f"{sys.executable} has no PyTorch; install torch, torchvision and timm")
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


def compare(args: argparse.Namespace, model: str, env: dict[str, str]) -> None:
    batch, size = (WORKLOADS | LARGE_WORKLOADS | (CPU_WORKLOADS if args.cpu else {}))[model]
    size_flag = "--length" if model.startswith("gpt2") else "--image-size"
    ours = [args.mezzo, "bench", "step", "--json", f"--model={model}", f"--batch-size={batch}", f"{size_flag}={size}"]
    ours.append("--device=cpu" if args.cpu else "--device=cuda")
    results = {"Mezzo": run(ours, env)}
    for name in [] if args.cpu else args.variants:
        results[f"Mezzo, {name}"] = run([*ours, *VARIANTS[name]], env)
    if args.own and model in OWN_FORMS and not args.cpu:
        results["Mezzo, a user's own"] = run([args.own, *OWN_FORMS[model].split(), str(batch), str(size)], env)
    for peer in ["cpu"] if args.cpu else ["eager"] if args.quick else args.peers:
        script = str(Path(__file__).with_name("torch_peer.py"))
        results[PEERS[peer]] = run([sys.executable, script, model, str(batch), str(size), peer], env)
    for name, result in results.items():
        ms = result["ms"]
        peak = f"{result['peak_gib']:.2f}" if "peak_gib" in result else ""
        cells = [f"{ms:.3f}", f"{batch / ms * 1e3:,.0f}", f"{ms / results['Mezzo']['ms']:.2f}", peak]
        print(f"| {model}, batch {batch} | {name} | {' | '.join(cells)} | {result['first_step_s']:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mezzo", default="mezzo", help="the program to time")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS | LARGE_WORKLOADS)
    parser.add_argument("--own", help="own_transformer, to time beside the transformers")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=[name for name in VARIANTS if name != "fp8"])
    parser.add_argument("--peers", nargs="*", choices=["eager", "compiled", "fp8"], default=["eager", "compiled"])
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--cpu", action="store_true", help="compare the CPU back ends")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        env = environment(cache)
        print("| Workload | Run by | ms a step | Samples/s | Time over Mezzo's | Peak GiB | First step, s |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for model in args.models or (CPU_WORKLOADS if args.cpu else WORKLOADS):
            compare(args, model, env)


if __name__ == "__main__":
    main()
