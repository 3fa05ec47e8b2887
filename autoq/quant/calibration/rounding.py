"""GPTQ (Frantar et al. 2022): each weight is rounded so as to make up for the errors of those before it."""

import torch
from torch import Tensor

_DAMPING = 0.01  # of the mean of the diagonal
_BLOCK = 64


class InputProducts:
    """The sum of each pair of inputs' products. The inputs themselves are kept for as long as they take less room."""

    def __init__(self, inputs: int) -> None:
        self._inputs, self._rows, self._sum = inputs, list[Tensor](), None

    def update(self, rows: Tensor) -> None:
        if self._sum is None and sum(map(len, [rows, *self._rows])) <= 2 * self._inputs:
            self._rows.append(rows.bfloat16() if rows.dtype is not torch.bfloat16 else rows.clone())
        else:
            self._sum, self._rows = self.total().addmm_(rows.T, rows), []  # type: ignore[assignment]

    def total(self) -> Tensor:
        total = torch.zeros(self._inputs, self._inputs, dtype=torch.float32) if self._sum is None else self._sum
        for rows in self._rows:
            total.addmm_(rows.float().T, rows.float())
        return total


def _inverse_factor(covariance: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, from the factor of the matrix in reverse order."""
    reverse, damping = covariance.flip(0, 1), _DAMPING * max(float(covariance.diagonal().mean()), 1e-20)
    while True:
        reverse.diagonal().add_(damping)
        factor, failed = torch.linalg.cholesky_ex(reverse)
        if not failed:
            return torch.linalg.solve_triangular(factor, torch.eye(len(factor), dtype=factor.dtype), upper=False).flip(
                0, 1
            )
        damping *= 10


def gptq(weight: Tensor, covariance: Tensor, steps: Tensor, group: int, low: int, high: int) -> Tensor:
    """Codes from `low` to `high`, on a grid with one of `steps` for each row and `group` of inputs.

    The inputs that vary most go first, while there are still many others to make up for them.
    """
    if not covariance.isfinite().all():
        raise FloatingPointError("the layer's inputs are too large for GPTQ")
    order = covariance.diagonal().argsort(descending=True, stable=True)
    factor = _inverse_factor(covariance[order][:, order])
    factor = (factor / factor.diagonal()[:, None]).contiguous()
    left, steps, groups = weight.T[order], steps.T.contiguous(), (order // group).tolist()
    codes = torch.empty(left.shape, dtype=torch.int8)
    for start in range(0, len(left), _BLOCK):
        stop = min(start + _BLOCK, len(left))
        errors, own = left[start:stop], factor[start:stop, start:stop].T.contiguous()  # each row becomes its error
        for place, row in enumerate(errors):
            row.addmv_(errors[:place].T, own[place, :place], alpha=-1)
            step = steps[groups[start + place]]
            codes[start + place] = code = (row / step).round_().clamp_(low, high)
            row.addcmul_(code, step, value=-1)
        left[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return codes[order.argsort()].T.contiguous()
