"""Assertions for pytest. They need no GPU."""

from typing import Any, Literal

from . import _native
from ._process import Worker
from .conversion import as_onnx


def assert_fp16_safe(
    model: Any, inputs: Any, *, precision: Literal["fp16", "bf16"] = "fp16", tolerance: float = 0.01
) -> None:
    """Fails, with the layer's name, if the model overflows in 16 bits on these inputs or is off by over the tolerance.

    The model runs in evaluation mode, as after `model.half()`. The arguments are as for `mezzo.convert`.
    """
    __tracebackhide__ = True
    with as_onnx(model, inputs) as (file, batches):
        is_safe, verdict = Worker().run(lambda: _native.judge(file, batches, precision, tolerance))
    if not is_safe:
        raise AssertionError(verdict)
