"""Repairs a model for 16 bits. An ONNX file needs no PyTorch."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy

from . import _native
from ._process import Worker


def _capsule(values: Any) -> Any:
    if not hasattr(values, "__dlpack__"):
        raise TypeError(f"an input must be a tensor or an array, not {type(values).__name__}")
    if hasattr(values, "detach"):
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    array = numpy.asarray(values)
    nearest = {"f": numpy.float32, "i": numpy.int64, "u": numpy.int64, "b": numpy.bool_}.get(array.dtype.kind)
    if nearest is None:
        raise TypeError(f"Mezzo has no tensors of {array.dtype}")
    return numpy.array(array, nearest, order="C").__dlpack__()


def _export(model: Any, batches: list[Any], file: Path) -> list[dict[str, Any]]:
    import inspect

    from torch.utils import _pytree as pytree

    from ._arguments import Arguments, spread
    from ._export import Export, Parts, varying_axes

    parts = Parts(model)
    calls = [spread(parts.model, [batch], {}) for batch in batches]
    flat = [Arguments(call) for call in calls]
    if len({own.form for own in flat}) > 1:
        raise _native.InvalidInput("the batches differ in more than their sizes; several inputs go in a tuple")
    positional = inspect.signature(parts.model.forward).bind(*calls[0][0], **dict.fromkeys(calls[0][1]))
    named = {key: value for key, value in positional.arguments.items() if value is not None and key not in calls[0][1]}
    names = [
        "_".join(str(getattr(part, "key", getattr(part, "idx", part))) for part in path)
        for path, leaf in pytree.tree_leaves_with_path(named | calls[0][1])
        if hasattr(leaf, "__dlpack__")
    ]

    def function(call: Any) -> list[Any]:
        return [leaf for leaf in pytree.tree_leaves(parts.model(*call[0], **call[1])) if hasattr(leaf, "__dlpack__")]

    export = Export(
        parts, function, flat[0], varying_axes([own.shapes for own in flat]), file, training=False, input_names=names
    )
    if not all(export.takes(own.shapes) for own in flat):
        raise _native.InvalidInput("one export of the model cannot take all the batches; give them one shape")
    return [dict(zip(names, own.tensors, strict=True)) for own in flat]


@contextlib.contextmanager
def as_onnx(model: Any, inputs: Any) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """The model's file, and its batches under the file's names."""
    batches = inputs if isinstance(inputs, list) else [inputs]
    if not batches:
        raise _native.InvalidInput("there must be real inputs, since random ones prove nothing")
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(model, str | os.PathLike):
            batches, model = _export(model, batches, Path(folder, "model.onnx")), Path(folder, "model.onnx")
        if not all(isinstance(batch, Mapping) for batch in batches):
            raise TypeError("a batch for an ONNX file is a dict with an array for each input")
        yield os.fspath(model), [{name: _capsule(values) for name, values in batch.items()} for batch in batches]


def convert(
    model: Any,
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    precision: Literal["fp16", "bf16"] = "fp16",
    tolerance: float = 0.01,
) -> _native.Conversion:
    """Writes a mixed-precision ONNX file of a PyTorch model or another such file, or raises Inaccurate.

    `inputs` is a batch or a list of them. A batch is a tensor, a tuple of the model's arguments, or a dict of them.
    """
    with as_onnx(model, inputs) as (file, batches):
        if os.path.exists(out) and os.path.samefile(file, out):
            raise _native.InvalidInput(f"{file}: the result would replace the model")
        return Worker().run(lambda: _native.convert(file, batches, os.fspath(out), precision, tolerance))
