"""Any optimizer's `state_dict` as named tensors and JSON, so that nothing is pickled."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass(frozen=True)
class OptimizerState:
    tensors: dict[str, Tensor]
    """Named PARAMETER/KEY, on the CPU."""
    values: dict[str, Any] = field(default_factory=dict)
    """The entries that are not tensors, named in the same way, and "param_groups"."""


def save_state(optimizer: Optimizer, names: dict[Tensor, str]) -> OptimizerState:
    state, order = optimizer.state_dict(), _order(optimizer, names)
    entries = {f"{order[i]}/{key}": value for i, own in state["state"].items() for key, value in own.items()}
    tensors = {key: value.to("cpu", copy=True).contiguous() for key, value in entries.items() if torch.is_tensor(value)}
    values = {key: value for key, value in entries.items() if key not in tensors}
    return OptimizerState(tensors, copy.deepcopy(values | {"param_groups": state["param_groups"]}))


def load_state(optimizer: Optimizer, names: dict[Tensor, str], saved: OptimizerState) -> None:
    entries = copy.deepcopy(saved.tensors | saved.values)
    groups = entries.pop("param_groups", None) or optimizer.state_dict()["param_groups"]
    indices = {name: i for i, name in enumerate(_order(optimizer, names))}
    state: dict[int, dict[str, Any]] = {}
    for path, value in entries.items():
        name, _, key = path.partition("/")
        state.setdefault(indices[name], {})[key] = value
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _order(optimizer: Optimizer, names: dict[Tensor, str]) -> list[str]:
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
