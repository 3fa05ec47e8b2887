"""autoq's figures in MLflow's forms."""

import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from mlflow.entities import Metric, Param, RunTag

_LONGEST_KEY = 250


def _keys(names: Collection[str]) -> list[str]:
    """MLflow takes few characters in a key, and some stores ignore case. Names that would meet get a checksum."""
    plain = [re.sub(r"[^\w\-. ]", "_", name) for name in names]
    counts, keys = Counter(key.casefold() for key in plain), []
    for name, key in zip(names, plain, strict=True):
        if counts[key.casefold()] > 1 or len(key) > _LONGEST_KEY:
            suffix = f" {hashlib.sha256(name.encode()).hexdigest()[:8]}"
            key = key[: _LONGEST_KEY - len(suffix)] + suffix
        keys.append(key)
    return keys


def metrics(
    values: Mapping[str, Any], logged: Mapping[str, float] | None = None, model_id: str | None = None
) -> list[Metric]:
    """Those that are numbers, and that differ from the `logged` ones: MLflow would show a repeat as a second point."""
    now, pairs = int(time.time() * 1000), zip(_keys(values), values.values(), strict=True)
    known = {key: float(value) for key, value in pairs if value is not None and math.isfinite(value)}
    return [Metric(key, value, now, 0, model_id) for key, value in known.items() if (logged or {}).get(key) != value]


def params(values: Mapping[str, Any]) -> list[Param]:
    return [Param(key, str(value)) for key, value in zip(_keys(values), values.values(), strict=True)]


def tags(values: Mapping[str, Any]) -> list[RunTag]:
    return [RunTag(key, str(value).lower() if isinstance(value, bool) else str(value)) for key, value in values.items()]
