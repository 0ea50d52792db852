"""Exports a function of a model to ONNX, so that it trains as in PyTorch or not at all."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

from ._arguments import Arguments
from ._native import InvalidInput

type Shapes = tuple[Sequence[int], ...]
type Function = Callable[[Any], list[torch.Tensor]]

_ONE_AT_A_TIME = threading.Lock()  # the exporter patches PyTorch while it runs
_ADVICE = (
    "Check that the model runs on this batch in PyTorch. If it does, take out what reads a tensor's values in Python, "
    'such as item() or an `if` on a tensor; for transformers, try attn_implementation="eager"'
)


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """The exporter drops label smoothing without a word, and takes no probabilities."""
    logs = functional.log_softmax(input, 1)
    weighted = logs if weight is None else logs * weight.reshape(-1, *[1] * (logs.dim() - 2))
    if target.is_floating_point():
        losses, counts = -(weighted * target).sum(1), torch.ones_like(logs.select(1, 0))
        counted = counts
    else:
        losses = functional.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction="none")
        counted = (target != ignore_index).to(logs.dtype)
        counts = counted if weight is None else counted * weight[torch.where(target == ignore_index, 0, target)]
    losses = (1 - label_smoothing) * losses - label_smoothing * weighted.mean(1) * counted
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _attention(*args: Any, **kwargs: Any) -> Any:
    """The result's strides would change between two of the exporter's stages, and break a view() behind it."""
    return functional.scaled_dot_product_attention(*args, **kwargs).clone(memory_format=torch.contiguous_format)


class _Faithful(torch.overrides.TorchFunctionMode):
    """Writes out, or refuses, what would be lost on the way to ONNX."""

    def __init__(self, training: bool) -> None:
        super().__init__()
        self._training = training

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.cross_entropy and (kwargs["label_smoothing"] or args[1].is_floating_point()):
            if kwargs.pop("size_average") is not None or kwargs.pop("reduce") is not None:
                raise InvalidInput("cross_entropy takes `reduction` here, not size_average or reduce")
            function = _cross_entropy
        if function is functional.scaled_dot_product_attention:
            function = _attention
        if not self._training:
            return function(*args, **kwargs)
        if function == torch.Tensor.data.__get__:
            function = torch.Tensor.detach
        if function is functional.embedding and kwargs["scale_grad_by_freq"]:
            raise InvalidInput("Mezzo does not implement an embedding's scale_grad_by_freq")
        if function in (torch.Tensor.register_hook, torch.Tensor.backward, torch.autograd.grad):
            raise InvalidInput(f"the model calls {function.__name__}(), which ONNX cannot hold")
        result = function(*args, **kwargs)
        if torch.is_grad_enabled():
            return result
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise InvalidInput(
                "the model has a torch.autograd.Function, whose backward() ONNX cannot hold. Write it with ops and "
                "detach(), and turn gradient checkpointing off"
            )
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)


class _Failed(BaseException):
    """Passes through the exporter, which would go on to slower ways that fail alike."""


class _Program(torch.nn.Module):
    """It has the model's parts as its own, so that they keep their names."""

    def __init__(self, parts: "Parts", run: Callable[[list[torch.Tensor]], list[torch.Tensor]]) -> None:
        super().__init__()
        self._modules = {**parts.model._modules, **parts.others}
        self._parameters, self._buffers = parts.model._parameters, parts.model._buffers
        self._non_persistent_buffers_set = parts.model._non_persistent_buffers_set
        self.training = False
        self._mezzo_run = run

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return self._mezzo_run(tensors)
        except Exception as error:
            raise _Failed from error


class Parts:
    """A model, and beside it a loss that is a module."""

    def __init__(self, model: torch.nn.Module, loss: Any = None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model = getattr(model, "_orig_mod", model)  # of torch.compile
        self.others = {"loss_" if hasattr(model, "loss") else "loss": loss} if isinstance(loss, torch.nn.Module) else {}

    def modules(self) -> dict[str, torch.nn.Module]:
        roots = {"": self.model, **self.others}
        return {
            name: module
            for prefix, root in roots.items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and buffers, under each of their names."""
        return {
            f"{layer}.{name}" if layer else name: tensor
            for layer, module in self.modules().items()
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        }

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """A layer that was put in evaluation mode within a model that trains stays so."""
        modes = [(module, module.training) for module in self.modules().values()]
        try:
            if not training or not self.model.training:
                self.model.train(training)
            yield
        finally:
            for module, mode in modes:
                module.training = mode


class Export:
    """`varying` has, for each tensor, the axes that should be open to other sizes."""

    def __init__(
        self,
        parts: Parts,
        function: Function,
        arguments: Arguments,
        varying: Sequence[set[int]],
        file: Path,
        *,
        training: bool,
        **options: Any,
    ) -> None:
        device = next((tensor.device for tensor in parts.tensors().values()), None)
        # Copies, since the exporter would take one tensor that is passed twice for one input.
        examples = [x.detach().to(device, copy=True, memory_format=torch.contiguous_format) for x in arguments.tensors]
        axes = [
            {axis: torch.export.Dim.AUTO for axis in own if axis < x.dim() and x.size(axis) > 1}
            for x, own in zip(examples, varying, strict=True)
        ]

        def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            with _Faithful(training):
                return function(arguments.rebuilt(tensors))

        try:
            with _quietly(), parts.in_mode(training), torch.enable_grad():
                program = torch.onnx.export(
                    _Program(parts, run),
                    (examples,),
                    dynamic_shapes=(axes,),
                    opset_version=23,
                    verbose=False,
                    **options,
                )
        except (_Failed, torch.onnx.OnnxExporterError) as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, InvalidInput):
                raise cause from None
            finding = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
            raise InvalidInput(f"PyTorch's exporter failed with {finding}. {_ADVICE}") from error.__cause__
        exported = program.exported_program
        if training:
            _refuse_changes(parts, exported.graph_signature)
        inputs = exported.graph_signature.user_inputs
        self._sizes = [node.meta["val"].shape for node in exported.graph.nodes if node.name in inputs]
        self._known = {arguments.shapes: True}
        program.save(file, external_data=True)

    def takes(self, shapes: Shapes) -> bool:
        """The file does not say for which sizes the trace took these branches, but the tracer knows."""
        if shapes not in self._known:
            pairs = [
                pair
                for traced, given in zip(self._sizes, shapes, strict=True)
                for pair in zip(traced, given, strict=True)
            ]
            self._known[shapes] = _fit(pairs)
        return self._known[shapes]


def _fit(sizes: list[tuple[Any, int]]) -> bool:
    symbolic = [(traced.node, given) for traced, given in sizes if not isinstance(traced, int)]
    if any(traced != given for traced, given in sizes if isinstance(traced, int)) or not symbolic:
        return False
    tracer = symbolic[0][0].shape_env
    values = {node.expr: given for node, given in symbolic if node.expr.is_Symbol}
    conditions = [*tracer.guards, *(each for some in tracer.deferred_runtime_asserts.values() for each in some)]
    return (
        all(given > 1 and node.expr.subs(values) == given for node, given in symbolic)
        and all(given in tracer.var_to_range[symbol] for symbol, given in values.items())
        and all(tracer.replace(each.expr).subs(values) != False for each in conditions)  # noqa: E712 - SymPy's own
    )


def _refuse_changes(parts: Parts, signature: Any) -> None:
    modules = parts.modules()
    for name in [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        if not isinstance(modules.get(name.rpartition(".")[0]), torch.nn.modules.batchnorm._BatchNorm):
            raise InvalidInput(f"the model changes {name} as it runs, and ONNX keeps only a batch norm's changes")
    for name, module in modules.items():
        if module._backward_hooks or module._backward_pre_hooks:
            raise InvalidInput(f"{name or 'the model'} has a backward hook, which Mezzo cannot call")
    for name, tensor in parts.tensors().items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise InvalidInput(f"{name} has a hook on its gradient, which Mezzo cannot call")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of the settings that are chosen here."""
    log = logging.getLogger("torch.onnx")
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        level = log.level
        log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            log.setLevel(level)


def varying_axes(seen: Sequence[Shapes]) -> list[set[int]]:
    """The first, and those on which the batches so far differ."""
    return [
        {0} | {axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
        for shapes in zip(*seen, strict=True)
    ]
