"""Notices what the user does to a model while a trainer has its own copy."""

import operator
from itertools import chain
from typing import Any

import torch

from ._export import Parts

_VERSION = operator.attrgetter("_version")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def contents_of(parts: Parts) -> list[Any]:
    """The layers, and a checksum of each tensor that does not depend on its device."""
    layers = [(name, type(module)) for name, module in parts.modules().items()]
    words = {name: tensor.detach().float().view(torch.int32) for name, tensor in parts.tensors().items()}
    return [layers, [(name, bits.shape, int(bits.sum(dtype=torch.int32))) for name, bits in words.items()]]


def settings_of(parts: Parts, training: bool) -> str:
    """What an export builds in, such as a dropout's probability or a hook."""
    with parts.in_mode(training):
        attributes = [vars(module) for module in parts.modules().values()]
        simple = [
            {key: value for key, value in own.items() if isinstance(value, int | float | str)} for own in attributes
        ]
        return repr([simple, [[*own["_forward_hooks"], *own["_forward_pre_hooks"]] for own in attributes]])


class Watch:
    """Quick enough for every step. It misses only a write through `.data`."""

    def __init__(self, parts: Parts) -> None:
        self._tensors = list(parts.tensors().values())
        self._views = [
            table.values()
            for module in parts.modules().values()
            for table in (
                vars(module),
                module._modules,
                module._parameters,
                module._buffers,
                module._forward_hooks,
                module._forward_pre_hooks,
            )
        ]
        self._objects = list(chain.from_iterable(self._views))
        self._flags = self._read_flags()

    def _read_flags(self) -> list[int]:
        return [*map(_VERSION, self._tensors), *map(_REQUIRES_GRAD, self._tensors), *map(len, self._views)]

    def has_seen_change(self) -> bool:
        same = all(map(operator.is_, chain.from_iterable(self._views), self._objects))
        return not same or self._read_flags() != self._flags
