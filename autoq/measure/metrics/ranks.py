"""Metrics of the order of scores, by SciPy and scikit-learn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr

from autoq.errors import InputError
from autoq.measure.metrics.classification import compared
from autoq.measure.metrics.custom import Computed, Metric
from autoq.measure.metrics.scoring import IGNORED
from autoq.measure.outputs import first_output
from autoq.models.batches import PARTS, target_of


class Spearman(Computed):
    """Of a model's one score for each row, or of the similarity of a pair's embeddings."""

    def __init__(self) -> None:
        super().__init__(Metric(compute=lambda found, wanted: spearmanr(found, wanted).statistic, name="spearman"))
        self.reads_answers = False

    def _predictions(self, output: Any, labels: Any) -> list[Any]:
        scores = first_output(output)
        return list((scores.flatten() if self.head.scalar else self.head.similarity(*scores.chunk(2))).numpy())

    def target(self, batch: Any, float_output: Any) -> Any:
        if not (self.head.scalar or (isinstance(batch, Mapping) and PARTS in batch)):
            raise InputError('metric: "spearman" takes one score for each row, or pairs of texts to embed')
        return super().target(batch, float_output)

    def chance(self, output: Any) -> float:
        return 0.1


def _area(scores: np.ndarray, labels: np.ndarray) -> float:
    """The mean over the classes that some rows have and some lack."""
    from sklearn.metrics import roc_auc_score  # it takes a second to import

    scores = scores.reshape(len(scores), -1)
    if labels.size == scores.size:
        labels = labels.reshape(scores.shape)
        has, classes = labels == 1, range(scores.shape[1])
    else:
        labels = labels.reshape(-1, 1)
        has = labels == range(scores.shape[1])
        classes = range(1, 2) if scores.shape[1] == 2 else range(scores.shape[1])
    counted = np.broadcast_to(labels != IGNORED, has.shape)
    columns = [(has[counted[:, place], place], scores[counted[:, place], place]) for place in classes]
    areas = [roc_auc_score(truth, found) for truth, found in columns if truth.any() and not truth.all()]
    return float(np.mean(areas)) if areas else np.nan


class RocAuc(Computed):
    """Each class against the rest."""

    needs_labels = True

    def __init__(self) -> None:
        super().__init__(Metric(compute=_area, name="roc_auc"))
        self.reads_answers = False

    def _predictions(self, output: Any, labels: Any) -> list[Any]:
        scores, head = first_output(output).double(), self.head
        if scores.dim() > 2:
            raise InputError('metric: "roc_auc" takes one score for each row and class')
        apart = head.scalar or head.multi_label or head.probabilities
        return list((scores if apart else scores.softmax(1)).numpy())

    def target(self, batch: Any, float_output: Any) -> Any:
        labels = torch.as_tensor(target_of(batch))
        compared(self.head, first_output(float_output), labels)  # refuses labels that are not its classes
        return labels, None

    def chance(self, output: Any) -> float:
        return 0.55
