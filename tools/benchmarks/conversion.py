"""Converts real models to FP16 with Mezzo, AutoCast and onnxruntime's converter, and judges each file in true FP16.

usage: conversion.py MEZZO PHOTOS FOLDER [MODEL ...]
FOLDER keeps the exports. Each tool sees three batches, and ONNX's reference evaluator runs a fourth.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import hub_models
import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

Arrays = dict[str, Any]


def by_mezzo(program: str, net: Path, batches: list[Path], out: Path) -> None:
    command = [
        program,
        "export",
        "--checkpoint",
        str(net),
        "--precision",
        "fp16",
        "--out",
        str(out),
        "--json",
        "--inputs",
    ]
    lines = subprocess.run([*command, *map(str, batches)], check=True, stdout=subprocess.PIPE).stdout.splitlines()
    result = json.loads(lines[-1])
    print(f"  {len(result['rescaled'])} nodes rescaled and {len(result['widened'])} widened", flush=True)


def by_autocast(_: str, net: Path, batches: list[Path], out: Path) -> None:
    from modelopt.onnx.autocast import convert_to_mixed_precision  # noqa: PLC0415

    folder = out.with_suffix(".batches")
    folder.mkdir(exist_ok=True)
    for batch in batches:
        (folder / batch.name).write_bytes(batch.read_bytes())
    onnx.save(convert_to_mixed_precision(str(net), keep_io_types=True, calibration_data=str(folder)), out)


def by_onnxruntime(_: str, net: Path, __: list[Path], out: Path) -> None:
    from onnxruntime.transformers import float16, onnx_model  # noqa: PLC0415

    model = onnx_model.OnnxModel(float16.convert_float_to_float16(str(net), keep_io_types=True))
    model.topological_sort()
    onnx.save(model.model, out)


def judge(file: Path, inputs: Arrays, exact: list[Any]) -> tuple[float, float]:
    """The worst output's relative L2 error, and the percentage of multiplications that were in FP16."""
    onnx.checker.check_model(file, full_check=True)
    onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    model = onnx.load(file)
    with np.errstate(all="ignore"):
        values: Any = ReferenceEvaluator(model).run(None, inputs, intermediate=True)
    counts = {True: 0.0, False: 0.0}
    for node in model.graph.node:
        if node.op_type in ("MatMul", "Gemm", "Conv"):
            first, second, result = values[node.input[0]], values[node.input[1]], values[node.output[0]]
            terms = second[0].size if node.op_type == "Conv" else first.shape[-1]
            counts[result.dtype == np.float16] += result.size * terms
    outputs = [values[port.name].astype(np.float64) for port in model.graph.output]
    errors = [np.linalg.norm(own - true) / np.linalg.norm(true) for own, true in zip(outputs, exact, strict=True)]
    return float(np.max(errors)), 100 * counts[True] / sum(counts.values())


def main() -> None:
    program, photos, kept, *chosen = sys.argv[1:]
    for key in chosen or hub_models.MODELS:
        folder = Path(kept) / key
        net = folder / "net.onnx"
        if not net.exists():
            hub_models.export(key, Path(photos), folder)
        inputs = dict(np.load(folder / "3.npz"))
        exact = onnxruntime.InferenceSession(net, providers=["CPUExecutionProvider"]).run(None, inputs)
        for convert in (by_mezzo, by_autocast, by_onnxruntime):
            tool = convert.__name__.removeprefix("by_")
            out = folder / f"{tool}.onnx"
            try:
                start = time.monotonic()
                convert(program, net, [folder / f"{index}.npz" for index in range(3)], out)
                seconds = time.monotonic() - start
                error, share = judge(out, inputs, exact)
                print(f"{key} {tool}: error {error:.2g}, {share:.1f}% in FP16, {seconds:.0f} s", flush=True)
            except Exception as failure:  # a rival may fail in any way
                print(f"{key} {tool}: fails with {str(failure)[:300]}", flush=True)


if __name__ == "__main__":
    main()
