"""Finds the fastest int8 version of a PyTorch model that keeps an accuracy budget.

Names load on first use, so that the command line starts quickly and serving imports no search.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoq.errors import InputError as InputError
    from autoq.measure.budget import Budget as Budget
    from autoq.measure.budget import Limits as Limits
    from autoq.measure.goals import Check as Check
    from autoq.measure.metrics.custom import Metric as Metric
    from autoq.measure.workload import Latency as Latency
    from autoq.quant.builder import plan_of as plan_of
    from autoq.quant.builder import quantize as quantize
    from autoq.quant.choice import Choice as Choice
    from autoq.quant.choice import Plan as Plan
    from autoq.quant.layers.registry import register_layer as register_layer
    from autoq.quant.ranges import HistogramObserver as HistogramObserver
    from autoq.quant.ranges import MinMaxObserver as MinMaxObserver
    from autoq.quant.ranges import MovingAverageObserver as MovingAverageObserver
    from autoq.quant.ranges import PercentileObserver as PercentileObserver
    from autoq.report.result import Result as Result
    from autoq.search.strategy import Search as Search
    from autoq.search.strategy import Strategy as Strategy
    from autoq.search.trial import Trial as Trial
    from autoq.storage.saving import load as load
    from autoq.storage.saving import save as save
    from autoq.tuner import Tuner as Tuner

__version__ = "0.1.0"

_NAMES = {
    "errors": ["InputError"],
    "measure.budget": ["Budget", "Limits"],
    "measure.metrics.custom": ["Metric"],
    "measure.goals": ["Check"],
    "measure.workload": ["Latency"],
    "quant.builder": ["plan_of", "quantize"],
    "quant.choice": ["Choice", "Plan"],
    "quant.layers.registry": ["register_layer"],
    "quant.ranges": [
        "HistogramObserver",
        "MinMaxObserver",
        "MovingAverageObserver",
        "PercentileObserver",
    ],
    "storage.saving": ["load", "save"],
    "report.result": ["Result"],
    "search.strategy": ["Search", "Strategy"],
    "search.trial": ["Trial"],
    "tuner": ["Tuner"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autoq' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autoq.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
