"""Python values as JSON, with tags for what JSON would change: tuples, sets, keys that are no strings, and tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TAG = "$autoq"


def encoded(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Its tensors go into `tensors`, under names that begin with `name`."""
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic):
        tensors[key := f"{name}:{len(tensors)}"] = value if isinstance(value, Tensor) else torch.tensor(value)
        return {_TAG: "tensor" if isinstance(value, Tensor) else "array", "value": key}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != _TAG for key in value):
            return {key: encoded(item, name, tensors) for key, item in value.items()}
        return {_TAG: "dict", "value": encoded([list(pair) for pair in value.items()], name, tensors)}
    if type(value) not in (list, tuple, set, bytes):
        raise TypeError(f"it holds a {type(value).__name__}")
    items = [encoded(item, name, tensors) for item in value]
    return items if type(value) is list else {_TAG: type(value).__name__, "value": items}


def decoded(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decoded(item, tensors) for key, item in value.items()}
    kinds: dict[str, Any] = {kind.__name__: kind for kind in (float, dict, tuple, set, bytes)}
    kinds |= {"tensor": lambda key: tensors[key].clone(), "array": lambda key: tensors[key].clone().numpy()[()]}
    return kinds[value[_TAG]](decoded(value["value"], tensors))
