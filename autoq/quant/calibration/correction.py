"""Means that hold on rows that they were not taken from. The calibration rows are dealt into folds to find out."""

from torch import Tensor

FOLDS = 8


def confirmed_mean(totals: Tensor, weights: Tensor) -> Tensor:
    """The mean of each column of errors, or zero where taking it away would not lower the error on other rows.

    `totals` is [folds, columns], and `weights` says how much each fold summed. Each fold in turn is corrected by the
    mean `m` of the others, which lowers its squared error by `2 * m * total - m**2 * weight`.
    """
    totals, weights = totals.double(), weights.double()[:, None]
    others = weights.sum() - weights
    means = ((totals.sum(0) - totals) / others).where(others > 0, 0)
    gain = (2 * means * totals - means.square() * weights).sum(0)
    return (totals.sum(0) / weights.sum()).where(gain > 0, 0).float()
