"""What a batch is."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.errors import InputError

OWN = "autoq."  # a batch's keys that begin with this are never given to the model
PARTS = OWN + "parts"  # several calls' inputs, such as queries and passages. Their outputs are stacked.
ROWS = OWN + "rows"  # a text for each row, which identifies it where the tensors are not laid out by row
LABEL = OWN + "label"  # a batch's "label", which its forward= is given under that name
REFERENCES = OWN + "references"  # the right texts, as they were before tokenizing


def column(values: Iterable[Any]) -> np.ndarray:
    """An item for each row, whatever the items are."""
    return np.fromiter(values, object)


def parts_of(batch: Any) -> list[Any]:
    return batch[PARTS] if isinstance(batch, Mapping) and PARTS in batch else [batch]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of any nesting, with `function` applied to its tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(function, item) for item in value))
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    return copy.deepcopy(value, {id(tensor): function(tensor) for tensor in tensors_in(value)})


def tensors_in(value: Any, depth: int = 8) -> Iterator[Tensor]:
    """The tensors of any nesting of containers and plain objects, in order."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            value = value.values()
        elif not isinstance(value, tuple | list):
            value = getattr(value, "__dict__", {}).values()
        for item in value:
            yield from tensors_in(item, depth - 1)


def _tensors_with_paths(value: Any, name: str) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [(name or "output", value)]
    if isinstance(value, Mapping):
        items = [(f"{name}_{key}" if name else str(key), item) for key, item in value.items()]
    else:
        items = [
            (f"{name or 'output'}_{i}", item) for i, item in enumerate(value if isinstance(value, tuple | list) else ())
        ]
    return [pair for path, item in items for pair in _tensors_with_paths(item, path)]


def distinct(names: Sequence[str]) -> list[str]:
    """A name that comes again gets the first of "_2", "_3" and so on that makes it no other's."""
    taken, chosen = set(names), dict[str, None]()
    for name in names:
        if name in chosen:
            name = next(numbered for number in count(2) if (numbered := f"{name}_{number}") not in taken)
            taken.add(name)
        chosen[name] = None
    return list(chosen)


def named_tensors(value: Any) -> dict[str, Tensor]:
    """The tensors of nested containers, by key or place: "logits", "output_0", or "output" for a lone tensor."""
    pairs = _tensors_with_paths(value, "")
    return dict(zip(distinct([path for path, _ in pairs]), (tensor for _, tensor in pairs), strict=True))


def cloned(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


def relative_error(found: Any, expected: Any) -> float:
    """Relative L2 distance between two nestings of tensors; infinite if their shapes differ."""
    left, right = list(tensors_in(found)), list(tensors_in(expected))
    if [t.shape for t in left] != [t.shape for t in right]:
        return torch.inf
    error = power = 0.0
    for a, b in zip(left, right, strict=True):
        a, b = (t.detach().float().nan_to_num(0, 0, 0) for t in (a, b))
        error += float(torch.linalg.vector_norm(a - b, dtype=torch.float64)) ** 2
        power += float(torch.linalg.vector_norm(b, dtype=torch.float64)) ** 2
    return (error / max(power, 1e-30)) ** 0.5


def is_column(value: Any) -> bool:
    """Whether it has an item for each row and is no tensor: an array, or a list of texts, numbers or images."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    if type(value) not in (list, tuple) or not value or next(tensors_in(value), None) is not None:
        return False
    # Two columns side by side are inputs and a target, and a pair of strings in a tuple is one of each.
    pair = len(value) <= 2 and (type(value) is tuple or isinstance(value[0], list | np.ndarray))
    return not pair and len({type(item) for item in value} - {int, float}) <= 1 and value[0] is not None


def is_records(target: Any) -> bool:
    """Whether it has a mapping for each row, as a detector's labels do."""
    return isinstance(target, list | tuple) and bool(target) and all(isinstance(row, Mapping) for row in target)


def renamed(batch: Mapping[Any, Any], old: str, new: str) -> dict[Any, Any]:
    return {new if key == old else key: item for key, item in batch.items()}


def target_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels", batch.get(LABEL))
    return batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 and not is_column(batch) else None


def inputs_of(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments for the model."""
    if isinstance(batch, tuple | list) and not hasattr(batch, "_fields") and not is_column(batch):
        if len(batch) not in (1, 2):
            raise InputError(
                f"a batch has {len(batch)} items, but must be (inputs,) or (inputs, target); "
                "write several inputs as ((a, b), target), or pass forward="
            )
        batch = batch[0]
        if isinstance(batch, tuple | list) and not hasattr(batch, "_fields") and not is_column(batch):
            return tuple(batch), {}
    if isinstance(batch, Mapping):
        return (), {key: value for key, value in batch.items() if key != "labels" and not str(key).startswith(OWN)}
    return (batch,), {}


def _first_column(value: Any) -> Any:
    if (tensor := next(tensors_in(value), None)) is not None or is_column(value):
        return value if tensor is None else tensor
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next((found for item in items if (found := _first_column(item)) is not None), None)


def is_empty(batch: Any) -> bool:
    first = next(tensors_in(batch), None)
    return (first is not None and not first.numel()) or (isinstance(batch, list) and not batch)


def rows_of(batch: Any) -> int:
    """The target's length, or else the first input's."""
    if isinstance(batch, Mapping) and ROWS in batch:
        return len(batch[ROWS])
    if is_records(target := target_of(batch)):
        return len(target)
    first = _first_column(target)
    first = _first_column(batch) if first is None else first
    return 1 if first is None or getattr(first, "shape", None) == () else len(first)
