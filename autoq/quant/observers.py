"""Pickles, such as the architectures in logged MLflow models, name the observers by this path."""

from autoq.quant.calibration.observers import (
    HistogramObserver,
    MinMaxObserver,
    MovingAverageObserver,
    PercentileObserver,
)

__all__ = ["HistogramObserver", "MinMaxObserver", "MovingAverageObserver", "PercentileObserver"]
