"""Trains a PyTorch model with Mezzo's kernels."""

import dataclasses
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils import _pytree as pytree

from . import _native
from ._arguments import Arguments, capsule_of, spread
from ._export import Export, Parts, Shapes, varying_axes
from ._native import InvalidInput
from ._optimizer import UserOptimizer
from ._process import Worker, world
from ._watch import Watch, contents_of, settings_of

type Kind = Literal["step", "evaluate", "predict"]

_LOG = logging.getLogger("mezzo")
_MOST_EXPORTS = 32
_PRECISIONS = ("fp16", "bf16", "fp8", "tf32", "fp32")


@dataclasses.dataclass(frozen=True)
class Lora:
    """As PEFT's LoraConfig. With no targets, it adapts every linear layer but `lm_head`."""

    rank: int = 8
    alpha: float = 8
    dropout: float = 0
    targets: Sequence[str] = ()
    modules_to_save: Sequence[str] = ()  # layers that train in full, such as a new head


@dataclasses.dataclass
class _Graph:
    key: tuple[Kind, str, str]
    shapes: Shapes
    export: Export
    outputs: Arguments | None  # of a prediction


class Trainer:
    """Trains a copy of the model. `update_model()` writes it back.

    `loss_function(outputs, targets)` is None for a model that returns its own loss. `accumulate` calls of `step()` make
    one update, on the mean of their losses. `device` is the model's GPU by default, or else the best one there is.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        loss_function: Callable[[Any, Any], torch.Tensor] | None,
        optimizer: torch.optim.Optimizer,
        *,
        precision: Literal["fp16", "bf16", "fp8", "tf32", "fp32"] = "fp16",
        clip_norm: float = 0,
        accumulate: int = 1,
        lora: Lora | None = None,
        fp32_layers: Sequence[str] = (),
        device: str | torch.device | None = None,
    ) -> None:
        if precision not in _PRECISIONS:
            raise InvalidInput(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
        if not (loss_function is None or callable(loss_function)):
            raise TypeError(f"the loss function must be callable or None, not {type(loss_function).__name__}")
        for names in (fp32_layers, *((lora.targets, lora.modules_to_save) if lora else ())):
            if isinstance(names, str):
                raise TypeError(f"layers are named in a list, such as [{names!r}]")
        self._parts = Parts(model, loss_function)
        self._loss_function = loss_function
        self._optimizer = UserOptimizer(optimizer)
        self._optimizer.names(self._parts.tensors())
        self._lora = lora
        gpus = [tensor.device for tensor in self._parts.tensors().values() if tensor.is_cuda]
        adapters = _native.LoraOptions(lora.rank, lora.alpha, lora.dropout, lora.targets) if lora else None
        self._options = _native.Options(
            str(device or (gpus or ["auto"])[0]),
            precision,
            clip_norm,
            accumulate,
            fp32_layers,
            adapters,
            torch.initial_seed(),
        )
        self._group = world()
        self._worker = Worker()
        self._lock = threading.RLock()
        self._checkpoint: _native.Checkpoint | None = None  # waits for the first step
        self._contents: list[Any] = []
        self._layout: list[Any] = []
        self._batches = 0  # since the model was updated
        self._start_over()

    def step(self, *inputs: Any, **keywords: Any) -> None:
        """Takes the model's arguments and, if there is a loss function, the targets after those that are positional."""
        with self._lock:
            settings = self._optimizer.settings()
            graph, batch, stream = self._prepare("step", inputs, keywords)
            self._is_ahead = True
            self._batches += 1
            self._optimizer.note_step()
            self._run(lambda native: native.step(graph, batch, settings, stream))

    def evaluate(self, *inputs: Any, **keywords: Any) -> float:
        """The loss of a batch as `step()` takes it, in evaluation mode."""
        with self._lock:
            graph, batch, stream = self._prepare("evaluate", inputs, keywords)
            return float(torch.from_dlpack(self._run(lambda native: native.infer(graph, batch, stream))[0]))

    def predict(self, *inputs: Any, **keywords: Any) -> Any:
        """The model's outputs in evaluation mode, on the CPU."""
        with self._lock:
            graph, batch, stream = self._prepare("predict", inputs, keywords)
            outputs = self._graphs[graph].outputs
            assert outputs
            return outputs.rebuilt(
                [*map(torch.from_dlpack, self._run(lambda native: native.infer(graph, batch, stream)))]
            )

    def status(self) -> _native.Status:
        """Waits for the steps so far. `loss` and `gradient_norm` are those of the last."""
        with self._lock:
            if self._checkpoint:
                return self._checkpoint.status()
            return self._run(_native.Trainer.status) if self._graphs else _native.Status()

    def update_model(self, *, force: bool = False) -> None:
        """Writes the weights, with any adapters merged, to the model, and the moments to the optimizer.

        It refuses to overwrite what else has changed the model, unless it is forced to.
        """
        with self._lock, torch.no_grad():
            if not self._is_ahead:
                return
            if not self._graphs:
                raise InvalidInput("a checkpoint is restored by the first batch: call step(), evaluate() or predict()")
            if not force and contents_of(self._parts) != self._contents:
                raise InvalidInput("the model was changed while it trained; update_model(force=True) overwrites that")
            tensors = self._parts.tensors()
            for name, capsule in self._run(_native.Trainer.weights).items():
                values = torch.from_dlpack(capsule)
                if name in tensors and tensors[name].shape == values.shape:
                    tensors[name].copy_(values)
            for layer, module in self._parts.modules().items():
                if (
                    getattr(module, "num_batches_tracked", None) is not None
                    and layer not in self._roles[1]
                    and not self._lora
                ):
                    module.num_batches_tracked += self._batches
            self._optimizer.write_state(tensors, self._run(_native.Trainer.moments))
            self._batches = 0
            self._is_ahead = False
            self._contents = contents_of(self._parts)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes a checkpoint of the weights, the optimizer and the loss scale. Every rank must call it."""
        with self._lock:
            self._run(lambda native: native.save(os.fspath(file)))

    def load(self, file: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint. The scheduler and the place in the data are yours to restore."""
        with self._lock:
            checkpoint = self._worker.run(lambda: _native.Checkpoint.load(os.fspath(file)))
            checkpoint.status()  # refuses one with no optimizer
            if self._graphs:
                self._run(lambda native: native.restore(checkpoint))
            self._checkpoint = None if self._has_optimizer else checkpoint
            self._is_ahead = True

    def save_adapters(self, folder: str | os.PathLike[str]) -> None:
        """As PEFT's save_pretrained(). Every rank must call it."""
        with self._lock:
            self._run(lambda native: native.save_adapters(os.fspath(folder)))

    def _run[Result](self, work: Callable[[_native.Trainer], Result]) -> Result:
        kept = self._worker.kept
        messages: list[tuple[bool, str]] = []

        def job() -> Result:
            if "trainer" not in kept:
                raise InvalidInput("there has been no step yet")
            try:
                return work(kept["trainer"])
            finally:
                messages.extend(kept["trainer"].take_messages())

        try:
            return self._worker.run(job)
        finally:
            for is_warning, text in messages:
                _LOG.log(logging.WARNING if is_warning else logging.INFO, "%s", text)

    def _start_over(self) -> None:
        """From the model and optimizer as they are."""
        self._graphs: list[_Graph] = []
        self._has_optimizer = False
        self._is_ahead = self._checkpoint is not None  # of the model
        self._batches = 0
        self._roles: tuple[set[str], set[str]] = (set(), set())
        self._watch: Watch | None = None

    def _follow_changes(self) -> None:
        """A model that is up to date may be changed at will. One that is behind, only in its settings."""
        layout = self._optimizer.layout()
        just_updated = self._has_optimizer and not self._is_ahead
        if self._watch and not self._watch.has_seen_change() and layout == self._layout and not just_updated:
            return
        contents = contents_of(self._parts)
        if self._graphs and (contents != self._contents or layout != self._layout):
            if self._is_ahead and self._has_optimizer:
                raise InvalidInput(
                    "the model's layers or weights, or the optimizer's groups or state, were changed while it trained. "
                    "Call update_model() before such a change; after one, update_model(force=True) goes on from the "
                    "trainer's weights"
                )
            self._start_over()
        self._contents, self._layout = contents, layout
        self._settings = {training: settings_of(self._parts, training) for training in (False, True)}
        self._has_roles = False
        self._watch = Watch(self._parts)

    def _prepare(self, kind: Kind, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[int, list[Any], int]:
        targets = None
        if self._loss_function and kind != "predict":
            if not inputs:
                raise TypeError("the targets are missing; they follow the model's positional inputs")
            *inputs, targets = inputs
        arguments = Arguments((*spread(self._parts.model, inputs, keywords), targets))
        if kind == "step" and not self._has_optimizer:
            self._start_over()  # a graph for evaluation may lack weights
        self._follow_changes()
        key = (kind, self._settings[kind == "step"], arguments.form)
        fitting = (i for i, own in enumerate(self._graphs) if own.key == key and own.export.takes(arguments.shapes))
        if (graph := next(fitting, None)) is None:
            graph = self._add_graph(key, arguments)
        if kind == "step" and not self._has_roles:
            self._set_roles()
        if kind == "step" and not self._has_optimizer:
            self._make_optimizer()
        return graph, [capsule_of(tensor) for tensor in arguments.tensors], arguments.stream()

    def _loss_of(self, outputs: Any, targets: Any) -> torch.Tensor:
        if self._loss_function:
            loss = self._loss_function(outputs, targets)
        else:
            loss = (
                outputs.get("loss")
                if isinstance(outputs, Mapping)
                else outputs[0]
                if isinstance(outputs, tuple | list)
                else outputs
            )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise InvalidInput(f"the loss must be a tensor of one number, not {found}. Does the model need `labels`?")
        return loss

    def _add_graph(self, key: tuple[Kind, str, str], arguments: Arguments) -> int:
        if len(self._graphs) >= _MOST_EXPORTS:
            raise InvalidInput(
                f"the model had to be exported {_MOST_EXPORTS} times. Pass a number that changes as a tensor, and pad "
                "the batches to a few shapes"
            )
        predicted: list[Arguments] = []

        def function(tree: Any) -> list[torch.Tensor]:
            outputs = self._parts.model(*tree[0], **tree[1])
            if key[0] != "predict":
                return [self._loss_of(outputs, tree[2])]
            predicted.append(Arguments(pytree.tree_map(lambda x: x if isinstance(x, torch.Tensor) else None, outputs)))
            return predicted[-1].tensors

        varying = varying_axes([arguments.shapes, *(own.shapes for own in self._graphs if own.key == key)])
        _LOG.info("exporting the model for %s() on tensors of shapes %s", key[0], [*map(list, arguments.shapes)])
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            export = Export(self._parts, function, arguments, varying, file, training=key[0] == "step", optimize=False)
            self._watch = Watch(self._parts)
            self._import(str(file), key[0])
        self._graphs.append(_Graph(key, arguments.shapes, export, predicted[-1] if predicted else None))
        return len(self._graphs) - 1

    def _import(self, file: str, kind: Kind) -> None:
        kept, options, group, checkpoint = self._worker.kept, self._options, self._group, self._checkpoint
        number = len(self._graphs)
        if number > 0:
            trained = set() if kind != "step" else self._parts.tensors().keys() - self._roles[0]
            self._run(lambda native: native.add_graph(file, number, trained))
            return
        self._worker.run(kept.clear)
        self._worker.run(lambda: kept.update(trainer=_native.Trainer(file, options, group)))
        if checkpoint and kind != "step":
            self._run(lambda native: native.restore(checkpoint))

    def _set_roles(self) -> None:
        tensors = self._parts.tensors()
        if self._lora:
            whole = {
                layer: {name for name in tensors if f".{layer}." in f".{name}"} for layer in self._lora.modules_to_save
            }
            if unknown := [layer for layer, names in whole.items() if not names]:
                raise InvalidInput(f"modules_to_save: the model has no layer {unknown[0]!r}")
            trained = set().union(*whole.values())
        else:
            trained = {name for name in set().union(*self._optimizer.names(tensors)) if tensors[name].requires_grad}
        with self._parts.in_mode(True):
            evaluating = {name for name, module in self._parts.modules().items() if not module.training}
        roles = self._roles = (tensors.keys() - trained, evaluating)
        self._run(lambda native: native.set_roles(*roles))
        self._has_roles = True

    def _make_optimizer(self) -> None:
        tensors = self._parts.tensors()
        names = self._optimizer.names(tensors)
        if self._lora:  # an adapter is in the group of its layer's weight, or else in the first
            names[0] |= tensors.keys() - set().union(*names)
        groups, state = self._optimizer.groups(names), self._optimizer.read_state(tensors)
        self._run(
            lambda native: native.make_optimizer(groups, {name: _native.Moments(*own) for name, own in state.items()})
        )
        if checkpoint := self._checkpoint:
            self._run(lambda native: native.restore(checkpoint))
        self._checkpoint = None
        self._has_optimizer = True
