"""Mixed-precision training of PyTorch models, in which an overflow never corrupts a run and is always explained."""

from typing import TYPE_CHECKING, Any

from . import testing
from ._native import Diverged, Error, Inaccurate, InvalidInput, MachineError, OutOfMemory
from ._native import version as __version__
from ._process import rank, ranks
from .conversion import convert

if TYPE_CHECKING:
    from .trainer import Lora, Trainer

__all__ = ["Diverged", "Error", "Inaccurate", "InvalidInput", "Lora", "MachineError", "OutOfMemory", "Trainer"]
__all__ += ["__version__", "convert", "rank", "ranks", "testing"]


def __getattr__(name: str) -> Any:
    """These two need PyTorch, and nothing else here does."""
    if name not in ("Lora", "Trainer"):
        raise AttributeError(f"module 'mezzo' has no attribute {name!r}")
    from . import trainer

    return getattr(trainer, name)
