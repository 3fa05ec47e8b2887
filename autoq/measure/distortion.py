"""How far a model's outputs are from the float model's. The measures add up over independent errors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoq.measure.outputs import answers_in, named_outputs, same_answer, scored_outputs
from autoq.measure.spread import Spread
from autoq.models.padding import Tokens

_KEPT_VALUES = 2**16
_KEPT_TOKENS = 32


def _signs(like: Tensor, random: torch.Generator) -> Tensor:
    return torch.empty(like.shape).bernoulli_(0.5, generator=random).mul_(2).sub_(1)


def _is_by_token(name: str, tensor: Tensor, tokens: Tokens | None) -> bool:
    """A matrix has a column for each class or feature, whatever its width, unless it marks the ends of a span."""
    has_token_axis = tensor.dim() > 2 or name in ("start_logits", "end_logits")
    return tokens is not None and has_token_axis and tensor.shape[:2] == tokens.real.shape


def _real_logits(output: Any, tokens: Tokens | None) -> Tensor:
    logits = scored_outputs(output)[0]
    if tokens and _is_by_token("logits", logits, tokens) and not tokens.real.all():
        return logits[tokens.real][None]
    return logits


class Distortion(ABC):
    """`tokens` says which of a batch's tokens are real. Outputs at the others do not count."""

    @abstractmethod
    def sketch(self, output: Any, tokens: Tokens | None = None) -> Any:
        """As much of a float output as `compare` needs, in bounded memory."""

    @abstractmethod
    def compare(self, output: Any, sketch: Any) -> tuple[float, float]:
        """The numerator and denominator of the distortion, to be summed over batches."""

    @abstractmethod
    def probe(self, output: Any, random: torch.Generator, tokens: Tokens | None = None) -> tuple[Tensor, float]:
        """A random projection of the output, and the denominator.

        A small change of the output moves the projection by an amount whose expected square is the numerator.
        """


class SquaredError(Distortion):
    """The squared error over the float output's squared size. With `spreads`, parts on any scale count alike."""

    def __init__(self, spreads: Sequence[Spread] = ()) -> None:
        self._spreads = spreads

    def _values(self, output: Any, tokens: Tokens | None) -> list[Tensor]:
        tensors = scored_outputs(output)
        if len(tensors) == len(self._spreads) and (len(tensors) > 1 or self._spreads[0].parts):
            tensors = [spread.evened(tensor.float()) for spread, tensor in zip(self._spreads, tensors, strict=True)]
        if tokens is None:
            return tensors
        named = zip(named_outputs(output), tensors, strict=True)
        return [tensor[tokens.real] if _is_by_token(name, tensor, tokens) else tensor for name, tensor in named]

    def sketch(self, output: Any, tokens: Tokens | None = None) -> tuple[list[Tensor], Tokens | None]:
        flat = [t.detach().flatten() for t in self._values(output, tokens)]
        return [t[:: len(t) // _KEPT_VALUES | 1].to(torch.float32, copy=True) for t in flat], tokens

    def compare(self, output: Any, sketch: tuple[list[Tensor], Tokens | None]) -> tuple[float, float]:
        expected, tokens = sketch
        found, _ = self.sketch(output, tokens)
        if [t.shape for t in found] != [t.shape for t in expected]:
            return 1.0, 1.0  # such as a detector that found other objects
        error = power = 0.0
        for mine, theirs in zip(found, expected, strict=True):
            finite = theirs.isfinite()  # masked logits are -inf in both
            error += float((mine - theirs)[finite].double().square().sum())
            power += float(theirs[finite].double().square().sum())
        return error, power

    def probe(self, output: Any, random: torch.Generator, tokens: Tokens | None = None) -> tuple[Tensor, float]:
        values = torch.cat([t.float().nan_to_num(0, 0, 0).flatten() for t in self._values(output, tokens)])
        return (values * _signs(values, random)).sum(), float(values.detach().square().sum())


class Divergence(Distortion):
    """The KL divergence for each token, over the float model's likeliest tokens and one bucket for the rest."""

    @staticmethod
    def _buckets(logits: Tensor, index: Tensor) -> Tensor:
        chances = torch.stack([row.float().softmax(-1).gather(-1, i) for row, i in zip(logits, index, strict=True)])
        return torch.cat([chances, 1 - chances.sum(-1, keepdim=True)], -1).double().clamp(min=1e-7)

    def sketch(self, output: Any, tokens: Tokens | None = None) -> tuple[Tensor, Tensor, Tokens | None]:
        logits = _real_logits(output, tokens)
        index = logits.topk(min(_KEPT_TOKENS, logits.shape[-1])).indices
        return index, self._buckets(logits, index), tokens

    def compare(self, output: Any, sketch: tuple[Tensor, Tensor, Tokens | None]) -> tuple[float, float]:
        index, expected, tokens = sketch
        found = self._buckets(_real_logits(output, tokens), index)
        return float((expected * (expected / found).log() - expected + found).sum()), index.shape[:-1].numel()

    def probe(self, output: Any, random: torch.Generator, tokens: Tokens | None = None) -> tuple[Tensor, float]:
        logits = _real_logits(output, tokens).float()
        chances = logits.detach().softmax(-1)
        direction = _signs(chances, random).mul_(chances.sqrt())
        direction -= chances.mul_(direction.sum(-1, keepdim=True))
        return (logits.nan_to_num(0, 0, 0) * direction).sum() / 2**0.5, logits.shape[:-1].numel()


class Mismatch(Distortion):
    """For token ids or text: the share of rows whose answer changed."""

    def sketch(self, output: Any, tokens: Tokens | None = None) -> list[Any]:
        return answers_in(output)

    def compare(self, output: Any, sketch: list[Any]) -> tuple[float, float]:
        return len(sketch) - sum(map(same_answer, answers_in(output), sketch)), len(sketch)

    def probe(self, output: Any, random: torch.Generator, tokens: Tokens | None = None) -> tuple[Tensor, float]:
        raise RuntimeError("the output holds no floats")
