"""Captures the parts of a model that can be traced, as short programs with fused steps.

A graph is only an accelerator: whatever cannot be captured, or does not check out, runs as the user wrote it.
"""

import inspect
import operator
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from autoq.quant.kernels.base import ACTIVATIONS


class NotCaptured(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Slot:
    """The value that an earlier step made."""

    name: str


@dataclass(frozen=True)
class Step:
    """A node of torch.fx, or `op="layer"`: a layer on `args[0]`, then `norm`, then `+ args[1]`, then `activation`."""

    name: str
    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    norm: str | None = None
    activation: str | None = None

    @property
    def reads(self) -> list[str]:
        found: list[Any] = []
        fx.node.map_aggregate((self.args, self.kwargs), found.append)
        return [item.name for item in found if isinstance(item, Slot)]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _activation_of(module: nn.Module) -> str | None:
    """Libraries each have their own GELU class, so a likely name is followed by a look at the values."""
    name = type(module).__name__.lower()
    if ("relu" in name or "gelu" in name) and not list(module.parameters()):
        far = torch.logspace(1, 6, 11, dtype=torch.float32)
        x = torch.cat([torch.linspace(-8, 8, 161, dtype=torch.float32), far, -far])
        y = module.forward(x.clone())
        for activation, function in ACTIVATIONS.items():
            if y.shape == x.shape and torch.allclose(y, function(x), atol=1e-5, rtol=1e-6):
                return activation
    return None


class _Tracer(fx.Tracer):
    def __init__(self, layers: Collection[nn.Module]) -> None:
        super().__init__()
        self.layers = layers

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m in self.layers or super().is_leaf_module(m, module_qualified_name) or _activation_of(m) is not None


def _snapshot(module: nn.Module) -> list[Any]:
    return [
        (name, id(value), len(value) if isinstance(value, list | dict | set) else None)
        for part in module.modules()
        for name, value in vars(part).items()
    ]


def _trace(module: nn.Module, layers: Collection[nn.Module]) -> fx.Graph:
    if len(inspect.signature(module.forward).parameters) != 1:
        raise NotCaptured("it takes more than one argument")
    if any(has_hooks(part) for part in module.modules() if part is not module):
        raise NotCaptured("it has hooks inside")
    before = _snapshot(module)
    try:
        graph = _Tracer(layers).trace(module)
    except Exception as error:
        raise NotCaptured(f"it cannot be traced ({type(error).__name__})") from error
    if _snapshot(module) != before:
        raise NotCaptured("it keeps state, or makes tensors of its own")
    for node in list(graph.nodes):
        if (
            node.op == "call_module"
            and type(module.get_submodule(node.target)) in (nn.Dropout, nn.Identity)
            and node.args
        ):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return graph


def _activation_at(node: fx.Node, module: nn.Module) -> str | None:
    if node.op == "call_module":
        return _activation_of(module.get_submodule(str(node.target)))
    if node.target in (F.relu, torch.relu, torch.relu_) or (
        node.op == "call_method" and node.target in ("relu", "relu_")
    ):
        return "relu"
    if node.target is F.gelu:
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return None


def _slots(value: Any) -> Any:
    return fx.node.map_arg(value, lambda node: Slot(node.name))  # type: ignore[arg-type, return-value]


def _fused(node: fx.Node, module: nn.Module, dims: int, taken: set[fx.Node]) -> tuple[Step, list[fx.Node]]:
    """The longest chain of layer, batch norm, add and activation that starts at `node`."""
    chain, args, norm, activation = [node], [node.args[0]], None, None

    def following() -> fx.Node | None:
        users = list(chain[-1].users)
        return users[0] if len(users) == 1 and users[0] not in taken else None

    if (after := following()) and after.op == "call_module" and dims:
        candidate = module.get_submodule(str(after.target))
        plain = type(candidate) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        if plain and isinstance(candidate, _BatchNorm) and candidate.running_var is not None:
            norm = str(after.target)
            chain.append(after)
    if (after := following()) and after.target in (operator.add, torch.add) and not after.kwargs:
        others = [arg for arg in after.args if arg is not chain[-1]]
        if len(others) == 1 and isinstance(others[0], fx.Node):
            args.append(others[0])
            chain.append(after)
    if (after := following()) and (activation := _activation_at(after, module)):
        chain.append(after)
    return Step(chain[-1].name, "layer", node.target, _slots(tuple(args)), {}, norm, activation), chain


def capture(module: nn.Module, dims: dict[nn.Module, int]) -> list[Step]:
    """`dims` has the spatial dimensions of each layer that can be fused. Tracing may leave marks on `module`."""
    graph = _trace(module, dims)
    taken: set[fx.Node] = set()
    fused: dict[fx.Node, Step] = {}
    for node in graph.nodes:
        layer = module.get_submodule(node.target) if node.op == "call_module" else None
        if layer is not None and layer in dims and len(node.args) == 1:
            step, chain = _fused(node, module, dims[layer], taken)
            taken.update(chain)
            fused[chain[-1]] = step
    steps = [
        fused.get(node) or Step(node.name, node.op, node.target, _slots(node.args), dict(_slots(node.kwargs)))
        for node in graph.nodes
        if node in fused or node not in taken
    ]
    made = Counter(step.name for step in fused.values())
    if len(taken) == len(fused) and not any(made[name] for step in fused.values() for name in step.reads):
        raise NotCaptured("it has nothing to fuse")
    return steps
