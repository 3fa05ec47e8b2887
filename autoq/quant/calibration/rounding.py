"""GPTQ (Frantar et al. 2022): each weight is rounded so as to make up for the errors of those before it.

It is computed in the equal form of LDLQ (Chee et al. 2023), which inverts no matrix.
Every tensor here has a first axis for a convolution's groups, which share no inputs.
"""

import torch
from torch import Tensor

_DAMPING = 0.01  # of the mean of the diagonal
_CENTRING = 0.9  # not all of it, since other data has another mean
_BLOCK = 32


class InputProducts:
    """The sum of each pair of inputs' products. The inputs themselves are kept for as long as they take less room."""

    def __init__(self, groups: int, depth: int) -> None:
        self._kept: list[Tensor] = []
        self._products: Tensor | None = None
        self._sums = torch.zeros(groups, depth, dtype=torch.float64)
        self._weight = 0.0

    def update(self, windows: Tensor, weights: Tensor) -> None:
        """`windows` is [groups, count, depth], and `weights` says how much each counts."""
        self._sums += weights @ windows
        self._weight += float(weights.sum())
        scaled = windows * weights.sqrt()[:, None]
        count = sum(part.shape[1] for part in (scaled, *self._kept))
        if self._products is None and count <= 2 * self._sums.shape[1]:
            self._kept.append(scaled.bfloat16())
        else:
            self._products, self._kept = self._total().baddbmm_(scaled.mT, scaled), []

    def _total(self) -> Tensor:
        if self._products is not None:
            return self._products
        groups, depth = self._sums.shape
        total = torch.zeros(groups, depth, depth, dtype=torch.float32)
        for scaled in map(Tensor.float, self._kept):
            total.baddbmm_(scaled.mT, scaled)
        return total

    def covariance(self) -> Tensor:
        """What the inputs' mean does, the bias takes care of."""
        mean = (self._sums / self._weight).float()[..., None]
        return torch.baddbmm(self._total() / self._weight, mean, mean.mT, alpha=-_CENTRING)


def _feedback(covariance: Tensor) -> Tensor:
    """At [j, i], how much of the error at an earlier input i is added to the weight j before it is rounded."""
    reverse = covariance.flip(1, 2)
    diagonal = reverse.diagonal(dim1=1, dim2=2)
    damping = _DAMPING * diagonal.mean(1, keepdim=True).clamp(min=1e-20)
    while True:
        diagonal.add_(damping)
        factor, failed = torch.linalg.cholesky_ex(reverse)
        if not failed.any():
            lower = factor.flip(1, 2).mT.contiguous()  # the damped covariance is lower.mT @ lower
            return (lower / lower.diagonal(dim1=1, dim2=2)[..., None]).tril_(-1)
        damping = torch.where(failed[:, None] > 0, 10 * damping, damping)


def gptq(weight: Tensor, covariance: Tensor, steps: Tensor, block: int, low: int, high: int) -> Tensor:
    """Codes from `low` to `high` for a weight of [groups, outputs, depth].

    The grid has one of `steps` for each output and each `block` of inputs. The inputs that vary most go first, while
    there are still many others to make up for them.
    """
    if not covariance.isfinite().all():
        raise FloatingPointError("the layer's inputs are too large for GPTQ")
    order = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    feedback = _feedback(covariance[:, order][:, :, order])
    errors = weight.mT[:, order].contiguous()  # each input's weights, until they are rounded
    block_steps = steps.mT.contiguous().split(1, 1)
    input_steps = [block_steps[number] for number in (order // block).tolist()]
    codes = torch.empty(errors.shape, dtype=torch.int8)
    for start in range(0, len(order), _BLOCK):
        inputs = slice(start, start + _BLOCK)
        block_errors = errors[:, inputs]
        targets = torch.baddbmm(block_errors, feedback[:, inputs, :start], errors[:, :start])
        by_input = (tensor.split(1, 1) for tensor in (targets, block_errors, feedback[:, inputs, inputs]))
        for target, error, shares, step in zip(*by_input, input_steps[inputs], strict=True):
            code = target.baddbmm_(shares, block_errors).div_(step).round_().clamp_(low, high)
            error.addcmul_(code, step, value=-1)
        codes[:, inputs] = targets
    return codes[:, order.argsort()].mT.contiguous()
