"""Times Mezzo and PyTorch in one run, and prints the table. Run it with a Python that has PyTorch."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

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
# Those of networks/, whose sizes are their own.
USER_WORKLOADS = {
    "swin_tiny": (128, 0),
    "unet": (64, 0),
    "llama_small": (16, 0),
    "bert": (64, 0),
    "densenet121": (128, 0),
    "mixer": (128, 0),
    "dit": (128, 0),
    "by_hand": (64, 0),
    "autoencoder": (64, 0),
    "inception": (128, 0),
}
# Timed only by name, as few GPUs have the memory.
LARGE_WORKLOADS = {"gpt2_large": (8, 1024), "llama_1b": (4, 0), "llama_1b_lora": (4, 0)}
# Exported from PyTorch. Any other of timm's networks can be named so too.
IMPORTED = {
    "onnx/convnextv2_atto",
    "onnx/deit_tiny_patch16_224",
    "onnx/densenet121",
    "onnx/ghostnet_050",
    "onnx/inception_v3",
    "onnx/mobilenetv4_conv_small",
    "onnx/mobilevit_xxs",
    "onnx/nf_resnet26",
    "onnx/poolformer_s12",
    "onnx/regnety_002",
    "onnx/resnest14d",
    "onnx/swin_tiny_patch4_window7_224",
    "onnx/tf_efficientnetv2_b0",
}
CPU_WORKLOADS = {
    "resnet20": (128, 32),
    "resnet18": (32, 224),
    "vit_small": (8, 224),
    "convnext_tiny": (8, 224),
    "efficientnet_b0": (16, 224),
    "mobilenetv3_large": (32, 224),
}
# networks/ has these too, at the same sizes.
OWN_FORMS = {"gpt2", "gpt2_medium", "vit_base", "vit_small"}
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
    output = subprocess.run(command, env=env, stdout=PIPE, text=True, check=True).stdout
    result: dict[str, float] = json.loads(output.splitlines()[-1])
    return result


def sizes_of(args: argparse.Namespace, workload: str) -> tuple[str, int, int]:
    model, _, batch = workload.partition(":")
    known = WORKLOADS | USER_WORKLOADS | LARGE_WORKLOADS | (CPU_WORKLOADS if args.cpu else {})
    if model.startswith("onnx/"):
        known[model] = (128, 0)
    if model not in known or not (batch or "0").isdigit():
        sys.exit(f"{workload} is not MODEL or MODEL:BATCH; the models are {', '.join(known)} and onnx/NAME")
    return model, int(batch or known[model][0]), known[model][1]


def imported_command(args: argparse.Namespace, workload: str, action: str) -> list[str]:
    model, batch, _ = sizes_of(args, workload)
    script = Path(__file__).with_name("imported.py")
    return [sys.executable, str(script), model.removeprefix("onnx/"), str(batch), action]


def exported_file(workload: str, env: dict[str, str]) -> str:
    return os.path.join(env["MEZZO_CACHE_DIR"], workload.removeprefix("onnx/") + ".onnx")


def time_mezzo(args: argparse.Namespace, workload: str, env: dict[str, str]) -> dict[str, dict[str, float]]:
    model, batch, size = sizes_of(args, workload)
    own = [args.own, model, str(batch)]
    step = [args.mezzo, "bench", "step", "--json", "--device=cpu" if args.cpu else "--device=cuda"]
    if model in USER_WORKLOADS:
        return {"Mezzo": run(own, env)}
    if model.startswith("llama_1b"):
        return {"Mezzo": run([*own, "bf16"], env), "Mezzo, fp8": run([*own, "fp8"], env)}
    if model.startswith("onnx/"):
        ours = [*step, f"--model={exported_file(workload, env)}"]
        if not args.python:
            return {"Mezzo": run(ours, env)}
        # Python goes first, so that its first step finds the caches empty. Its loss scale starts higher than the
        # benchmark's, which flushes fewer gradients to zero, and so draws more power.
        python = run(imported_command(args, workload, "train"), env)
        return {"Mezzo": run([*ours, "--loss-scale=dynamic"], env), "Mezzo, from Python": python}
    size_flag = "--length" if model.startswith("gpt2") else "--image-size"
    ours = [*step, f"--model={model}", f"--batch-size={batch}", f"{size_flag}={size}"]
    results = {"Mezzo": run(ours, env)}
    for name in [] if args.cpu else args.variants:
        results[f"Mezzo, {name}"] = run([*ours, *VARIANTS[name]], env)
    if model in OWN_FORMS and not args.cpu:
        results["Mezzo, a user's own"] = run(own, env)
    return results


def compare(args: argparse.Namespace, workloads: list[str], env: dict[str, str]) -> None:
    """Their peers compile side by side. Then all is timed, one thing at a time."""
    script = [sys.executable, str(Path(__file__).with_name("torch_peer.py"))]
    lock = os.path.join(env["MEZZO_CACHE_DIR"], "lock")
    peers = {}
    exports = []
    for workload in workloads:
        if workload.startswith("onnx/"):
            exports.append(subprocess.Popen(imported_command(args, workload, exported_file(workload, env)), env=env))
        for peer in ["cpu"] if args.cpu else ["eager"] if args.quick else args.peers:
            command = [*script, *map(str, sizes_of(args, workload)), peer, lock]
            peers[workload, peer] = subprocess.Popen(command, env=env, stdin=PIPE, stdout=PIPE, text=True)
    for process in peers.values():
        assert process.stdout is not None
        process.stdout.readline()
    if any(export.wait() != 0 for export in exports):
        sys.exit("an export failed")
    for workload in workloads:
        results = time_mezzo(args, workload, env)
        for (of_workload, peer), process in peers.items():
            if of_workload == workload:
                output = process.communicate()[0]
                results |= {PEERS[peer]: json.loads(output.splitlines()[-1])} if process.returncode == 0 else {}
        model, batch, _ = sizes_of(args, workload)
        for name, result in results.items():
            ms = result["ms"]
            peak = f"{result['peak_gib']:.2f}" if "peak_gib" in result else ""
            cells = [f"{ms:.3f}", f"{batch / ms * 1e3:,.0f}", f"{ms / results['Mezzo']['ms']:.2f}", peak]
            print(
                f"| {model}, batch {batch} | {name} | {' | '.join(cells)} | {result['first_step_s']:.1f} |", flush=True
            )
    if failed := [workload for (workload, _), process in peers.items() if process.returncode != 0]:
        sys.exit(f"PyTorch failed on {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mezzo", default="mezzo", help="the program to time")
    parser.add_argument("--models", nargs="+", metavar="MODEL[:BATCH]")
    parser.add_argument("--own", default="user_networks", help="the program of networks/")
    parser.add_argument(
        "--jobs", type=int, default=1, help="how many workloads' peers compile at once, in the GPU's memory"
    )
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=[name for name in VARIANTS if name != "fp8"])
    parser.add_argument("--peers", nargs="*", choices=["eager", "compiled", "fp8"], default=["eager", "compiled"])
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--python", action="store_true", help="also time onnx/ models through the installed wheel")
    parser.add_argument("--cpu", action="store_true", help="compare the CPU back ends")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        env = environment(cache)
        print("| Workload | Run by | ms a step | Samples/s | Time over Mezzo's | Peak GiB | First step, s |")
        print("|---|---|--:|--:|--:|--:|--:|")
        workloads = args.models or list(CPU_WORKLOADS if args.cpu else [*WORKLOADS, *USER_WORKLOADS, *sorted(IMPORTED)])
        for first in range(0, len(workloads), args.jobs):
            compare(args, workloads[first : first + args.jobs], env)


if __name__ == "__main__":
    main()
