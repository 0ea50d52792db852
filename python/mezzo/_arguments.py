"""A call's arguments, as a flat list of tensors and all that is around them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_NEAREST_TYPE = {torch.float64: torch.float32, torch.int16: torch.int32, torch.int8: torch.int32}
_TYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool}


def spread(
    model: torch.nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A lone tuple, list or mapping holds the model's arguments, if its forward() can take them so."""
    if len(inputs) == 1 and isinstance(inputs[0], tuple | list | Mapping):
        lone = inputs[0]
        inputs = [dict(lone)] if isinstance(lone, Mapping) else inputs
        apart = ([], {**lone, **keywords}) if isinstance(lone, Mapping) else (list(lone), dict(keywords))
        try:
            inspect.signature(model.forward).bind(*apart[0], **apart[1])
            return apart
        except TypeError:
            pass
    return list(inputs), dict(keywords)


def capsule_of(tensor: torch.Tensor) -> Any:
    """In a type, layout and alignment that Mezzo takes. Most tensors are so already, and are not copied."""
    plain = tensor.detach().to(_NEAREST_TYPE.get(tensor.dtype, tensor.dtype)).resolve_neg().contiguous()
    return torch.utils.dlpack.to_dlpack(plain.clone() if plain.data_ptr() % 16 else plain)


class Arguments:
    def __init__(self, tree: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(tree)
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._leaves = [(leaf.dtype, leaf.dim()) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor | int | float | str | None):
                raise TypeError(f"a batch holds tensors, numbers, strings and None, not {type(leaf).__name__}")
        for tensor in self.tensors:
            if tensor.dtype not in _TYPES and tensor.dtype not in _NEAREST_TYPE:
                raise TypeError(f"Mezzo has no tensors of {tensor.dtype}")
            if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
                raise TypeError(
                    f"a tensor must be dense, on the CPU or a CUDA device, not {tensor.layout} on {tensor.device}"
                )
        if not self.tensors:
            raise TypeError("the batch has no tensor")
        self.form = f"{self._structure} {self._leaves}"  # all but the sizes
        self.shapes = tuple(tensor.shape for tensor in self.tensors)

    def rebuilt(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, tuple) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def stream(self) -> int:
        """PyTorch's current one, on the GPU that the tensors are on."""
        devices = [tensor.device for tensor in self.tensors if tensor.is_cuda]
        return int(torch.cuda.current_stream(devices[0]).cuda_stream) if devices else 0
