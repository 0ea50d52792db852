"""Converts the models of ONNX's node tests to 16 bits, each behind a matmul, so that every op meets every type.

usage: conversion.py MEZZO [PATTERN]
A file must pass the checker, load in onnxruntime if the original does, and keep to its error in ONNX's evaluator.
"""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from node_tests import NEWEST_OPSET, RANDOM, as_array
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

TOLERANCES = {"fp16": 0.01, "bf16": 0.05}


def behind_matmuls(model, factor):
    """Each FP32 input passes through a matmul. The first one's multiplies it by the factor."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph, nodes = model.graph, []
    graph.initializer.append(numpy_helper.from_array(np.array([-1, 1]), "column"))
    for index, port in enumerate(port for port in graph.input if port.type.tensor_type.elem_type == 1):
        name = port.name
        port.name = name + "/given"
        halves = np.full((2, 1), 0.5 * (factor if index == 0 else 1), np.float32)
        graph.initializer.append(numpy_helper.from_array(halves, name + "/halves"))
        nodes += [
            helper.make_node("Reshape", [port.name, "column"], [name + "/column"]),
            helper.make_node("Concat", [name + "/column"] * 2, [name + "/twice"], axis=1),
            helper.make_node("MatMul", [name + "/twice", name + "/halves"], [name + "/flat"]),
            helper.make_node("Shape", [port.name], [name + "/shape"]),
            helper.make_node("Reshape", [name + "/flat", name + "/shape"], [name]),
        ]
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)
    model.ir_version = max(model.ir_version, 4)
    return model


def loads(model):
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except Exception as error:
        return str(error)
    return ""


def error_between(actual, exact):
    actual, exact = np.asarray(actual, np.float64), np.asarray(exact, np.float64)
    counts = ~(np.isinf(exact) & (actual == exact))
    error = np.linalg.norm(actual[counts] - exact[counts])
    return error and error / np.linalg.norm(exact[counts])


def verdict_on(model, inputs, precision, folder):
    try:
        onnx.checker.check_model(model, full_check=True)
        exact = ReferenceEvaluator(model).run(None, inputs)
    except Exception:
        return "left out"
    onnx.save(model, folder / "net.onnx")
    np.savez(folder / "inputs.npz", **inputs)
    command = [
        sys.argv[1],
        "export",
        "--json",
        "--checkpoint",
        "net.onnx",
        "--inputs",
        "inputs.npz",
        "--out",
        "16.onnx",
    ]
    command += ["--precision", precision, "--tolerance", str(TOLERANCES[precision])]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        return {2: "refused", 3: "too inaccurate"}.get(run.returncode, f"FAILED: exit {run.returncode}: {run.stderr}")
    converted = onnx.load(folder / "16.onnx")
    try:
        onnx.checker.check_model(converted, full_check=True)
        actual = ReferenceEvaluator(converted).run(None, inputs)
    except Exception as error:
        return f"FAILED: {error!r}"
    # onnxruntime has few kernels for BF16 on the CPU.
    if precision == "fp16" and (refusal := loads(converted)) and not loads(model):
        return "FAILED: " + refusal
    if [*converted.graph.input, *converted.graph.output] != [*model.graph.input, *model.graph.output]:
        return "FAILED: its inputs or outputs have changed"
    error = np.max([error_between(*pair) for pair in zip(actual, exact, strict=True)])
    said = json.loads(run.stdout.splitlines()[-1])["error"]
    return "passed" if error <= TOLERANCES[precision] else f"FAILED: the error is {error:.2g}, and it said {said:.2g}"


def main():
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    counts = Counter()
    for case in collect_testcases():
        ports = [*case.model.graph.input, *case.model.graph.output]
        if RANDOM.search(case.name) or not all(port.type.HasField("tensor_type") for port in ports):
            continue
        if not re.search(sys.argv[2] if sys.argv[2:] else "", case.name) or ports[0].type.tensor_type.elem_type != 1:
            continue
        for entry in case.model.opset_import:
            entry.version = min(max(entry.version, 7), NEWEST_OPSET)
        for precision, factor in (("fp16", 1), ("bf16", 1), ("fp16", 2**18)):
            model = behind_matmuls(case.model, factor)
            given = zip(model.graph.input, case.data_sets[0][0], strict=True)
            with tempfile.TemporaryDirectory() as folder:
                verdict = verdict_on(model, {port.name: as_array(x) for port, x in given}, precision, Path(folder))
            counts[verdict.partition(":")[0]] += 1
            if verdict.startswith("FAILED"):
                print(case.name, precision, factor, verdict[:400], flush=True)
            if verdict == "refused":
                break
    print(dict(counts))
    sys.exit(counts["FAILED"] > 0)


if __name__ == "__main__":
    main()
