"""The metrics by name, and the default for a model."""

from typing import Any

import torch

from autoq.errors import InputError, nearest
from autoq.measure.metrics.classification import F1, Accuracy, Agreement
from autoq.measure.metrics.continuous import Correlation, MeanSquaredError, Perplexity, RSquared
from autoq.measure.metrics.custom import Metric, scoring_of
from autoq.measure.metrics.detection import MeanAveragePrecision
from autoq.measure.metrics.entities import EntityF1
from autoq.measure.metrics.masks import Dice, MeanIoU
from autoq.measure.metrics.ranks import RocAuc, Spearman
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.metrics.similarity import CentredCosine, Cosine
from autoq.measure.metrics.texts import Cer, Chrf, Wer
from autoq.measure.outputs import Head
from autoq.models.batches import inputs_of, is_records, parts_of, target_of, tensors_in

METRICS: dict[str, Scoring] = {
    own.name: own
    for own in (
        *(Accuracy(), F1(), RocAuc(), EntityF1(), Agreement(), Perplexity(), Chrf(), Wer(), Cer()),
        *(MeanSquaredError(), Correlation(), Spearman(), RSquared(), Cosine(), CentredCosine()),
        *(MeanAveragePrecision(), MeanIoU(), Dice()),
    )
}


def scoring_for(metric: str | Metric | Scoring) -> Scoring:
    if isinstance(metric, Metric):
        return scoring_of(metric)
    if isinstance(metric, Scoring):
        return metric
    if not isinstance(metric, str):
        raise InputError("metric: expected a name or an autoq.Metric; wrap a function as autoq.Metric(per_example=...)")
    if metric.lower() not in METRICS:
        raise InputError(f'metric: "{metric}" is unknown{nearest(metric, METRICS)}')
    return METRICS[metric.lower()]


def default_scoring(batch: Any, head: Head) -> Scoring:
    if head.decoder and head.follows_labels:
        listens = not {"input_features", "input_values"}.isdisjoint(inputs_of(batch)[1])
        return METRICS["agreement" if head.decoder.tokenizer is None else "wer" if listens else "chrf"]
    if len(parts_of(batch)) == 2:
        return METRICS["spearman"]
    if (target := target_of(batch)) is None:
        if head.cross_encoder and head.scalar:  # its scores rank, and no threshold is a decision
            return METRICS["r2"]
        if not head.outputs or head.multi_label or (head.probabilities and head.scalar):
            return METRICS["agreement"]
        return METRICS["r2" if head.scalar and len(head.outputs) == 1 else "centred_cosine"]
    if is_records(target) and "boxes" in target[0]:
        return METRICS["map"]
    if not head.outputs or head.binary_targets:
        return METRICS["accuracy"]
    first = next(tensors_in(target), None)
    floats = first.is_floating_point() if first is not None else torch.as_tensor(target).is_floating_point()
    ranks = head.cross_encoder and head.scalar  # a CrossEncoder's, which are on no label's scale
    return METRICS["accuracy" if not floats else "spearman" if ranks else "mse"]
