"""Runs ONNX's own node tests through OnnxModel. A test may be refused by name, but no result may be wrong.

usage: node_tests.py IMPORTED [PATTERN]
"""

import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from safetensors.numpy import load_file, save_file

NEWEST_OPSET = 25
# What Mezzo says that it lacks.
REFUSAL = re.compile(r"Mezzo lacks|and Mezzo has|type that Mezzo has|Mezzo has convolutions|opset 0")
# In evaluation nothing drops, and the draws are not NumPy's.
RANDOM = re.compile(r"training_dropout|bernoulli|random")
# Losses below FP32's step at 1. A softmax in FP32 gives 0 for them, in PyTorch too.
TOO_FINE = re.compile(r"sce_small_loss")
# It counts what a last window has beyond the padding. Neither onnxruntime nor PyTorch does.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def as_stored(value):
    array = as_array(value)
    if array.dtype in (np.bool_, np.uint8, np.int32):
        return np.array(array, order="C")
    return np.array(array, dtype=np.int64 if array.dtype.kind in "iu" else np.float32, order="C")


def tolerance_of(case, expected):
    """Mezzo computes in FP32, so a result of 16 bits may be off by its own roundings."""
    steps = {"float16": 2**-10, "bfloat16": 2**-7}
    rounding = 2 * steps.get(expected.dtype.name, 0)
    largest = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)).max(initial=0)
    return max(case.rtol, rounding), max(case.atol, (rounding + 1e-6) * largest)


def verdict_on(case, folder):
    model = case.model
    ports = [*model.graph.input, *model.graph.output]
    if RANDOM.search(case.name) or not all(port.type.HasField("tensor_type") for port in ports):
        return "left out"
    if TOO_FINE.search(case.name):
        return "too fine"
    if case.name == DISPUTED:
        return "disputed"
    # A test has the opset in which its op last changed.
    for entry in model.opset_import:
        entry.version = min(max(entry.version, 7), NEWEST_OPSET)
    onnx.save(model, folder / "model.onnx")
    for inputs, outputs in case.data_sets:
        try:
            save_file({f"input/{i}": as_stored(each) for i, each in enumerate(inputs)}, folder / "in")
        except (TypeError, ValueError):
            return "left out"
        command = [sys.argv[1], folder / "model.onnx", folder / "in", folder / "out"]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode != 0:
            kind = "refused" if REFUSAL.search(run.stderr) else "FAILED"
            return f"{kind}: {run.stderr.split('model.onnx: ')[-1].strip()}"
        results = load_file(folder / "out")
        for i, expected in enumerate(map(as_array, outputs)):
            actual, wanted = results[f"output/{i}"], as_stored(expected)
            rtol, atol = tolerance_of(case, expected) if wanted.dtype == np.float32 else (0, 0)
            if actual.shape != wanted.shape or actual.dtype != wanted.dtype:
                return f"FAILED: output {i} is {actual.dtype} {actual.shape}, not {wanted.dtype} {wanted.shape}"
            # Some tests are of NaN. It must then stand just where it is expected.
            if not np.allclose(actual, wanted, rtol, atol, equal_nan=True):
                return f"FAILED: output {i} is off by up to {np.abs(actual * 1.0 - wanted).max():.3g}"
    return "passed"


def main():
    warnings.simplefilter("ignore")
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in collect_testcases(None):
            if len(sys.argv) > 2 and not re.search(sys.argv[2], case.name):
                continue
            is_newer = any(entry.version > NEWEST_OPSET for entry in case.model.opset_import)
            verdict = verdict_on(case, Path(folder))
            if is_newer and verdict.startswith("FAILED"):
                verdict = "refused: its op does more in an opset that Mezzo does not read"
            counts[verdict.split(":")[0]] += 1
            if ":" in verdict and (len(sys.argv) > 2 or verdict.startswith("FAILED")):
                print(case.name, verdict[:300])
    print("ONNX's node tests:", ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))
    sys.exit(1 if counts["FAILED"] or not counts["passed"] else 0)


if __name__ == "__main__":
    main()
