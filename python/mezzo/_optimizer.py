"""Reads a PyTorch optimizer, and writes its state back."""

from collections.abc import Mapping
from typing import Any

import torch

from . import _native
from ._arguments import capsule_of
from ._native import InvalidInput

_MOMENTS = {
    torch.optim.SGD: ["momentum_buffer"],
    torch.optim.Adam: ["exp_avg", "exp_avg_sq"],
    torch.optim.AdamW: ["exp_avg", "exp_avg_sq"],
}
# The last three only choose among PyTorch's kernels.
_FOLLOWED = {
    "lr",
    "weight_decay",
    "momentum",
    "nesterov",
    "betas",
    "eps",
    "decoupled_weight_decay",
    "foreach",
    "fused",
    "capturable",
}


class UserOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) not in _MOMENTS:
            raise InvalidInput(f"Mezzo follows torch.optim's SGD, Adam and AdamW, not {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._moments = _MOMENTS[type(optimizer)]
        self._refused = optimizer.defaults.keys() - _FOLLOWED
        self.settings()

    def _rule(self, group: dict[str, Any]) -> str:
        if "betas" in group:
            return "adamw" if group["decoupled_weight_decay"] else "adam"
        return "nesterov" if group["nesterov"] else "sgd"

    def layout(self) -> list[Any]:
        """What cannot change while it trains. Loading a state dict replaces `state`."""
        groups = [(self._rule(group), *map(id, group["params"])) for group in self._optimizer.param_groups]
        return [id(self._optimizer.state), *groups]

    def settings(self) -> list[_native.GroupSettings]:
        """As the scheduler has left them."""
        if self._optimizer._optimizer_step_pre_hooks or self._optimizer._optimizer_step_post_hooks:
            raise InvalidInput("the optimizer has a step hook, which Mezzo cannot call")
        settings = []
        for group in self._optimizer.param_groups:
            for key in self._refused:
                if group.get(key):
                    raise InvalidInput(f"Mezzo does not implement the optimizer's {key}={group[key]}")
            rest = (*group["betas"], group["eps"]) if "betas" in group else (group["momentum"], 0, 0)
            settings.append(_native.GroupSettings(*map(float, (group["lr"], group["weight_decay"], *rest))))
        return settings

    def note_step(self) -> None:
        self._optimizer._opt_called = True  # or a scheduler warns

    def names(self, tensors: Mapping[str, torch.Tensor]) -> list[set[str]]:
        """Those in each group."""
        groups = [set(map(id, group["params"])) for group in self._optimizer.param_groups]
        if set().union(*groups) - set(map(id, tensors.values())):
            raise InvalidInput("the optimizer has a parameter that is in neither the model nor the loss function")
        return [{name for name, tensor in tensors.items() if id(tensor) in group} for group in groups]

    def groups(self, names: list[set[str]]) -> list[_native.UserGroup]:
        pairs = zip(self._optimizer.param_groups, names, strict=True)
        return [_native.UserGroup(self._rule(group), own) for group, own in pairs]

    def read_state(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, list[Any]]]:
        states = {name: self._optimizer.state.get(tensor, {}) for name, tensor in tensors.items()}
        return {
            name: (int(state.get("step", 1)), [capsule_of(state[key].float().cpu()) for key in self._moments])
            for name, state in states.items()
            if state.get(self._moments[0]) is not None
        }

    def write_state(self, tensors: Mapping[str, torch.Tensor], moments: Mapping[str, _native.Moments]) -> None:
        groups = {id(parameter): group for group in self._optimizer.param_groups for parameter in group["params"]}
        for name, own in moments.items():
            if not (group := groups.get(id(tensors.get(name)))) or group.get("momentum") == 0:
                continue
            parameter = tensors[name]
            state = self._optimizer.state[parameter]
            for key, values in zip(self._moments, own.values, strict=True):
                state[key] = torch.empty_like(parameter).copy_(torch.from_dlpack(values))
            if "betas" in group:
                device = parameter.device if group["fused"] or group["capturable"] else "cpu"
                state["step"] = torch.tensor(float(own.updates), device=device)
