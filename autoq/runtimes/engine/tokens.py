"""Compares the tokens that an export generates with those of the torch model's `generate`."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoq.errors import InputError
from autoq.models.batches import inputs_of
from autoq.models.copies import copy_of
from autoq.runtimes.engine.generation import Generating, Prompts
from autoq.runtimes.engine.model import EngineModel
from autoq.runtimes.engine.policy import without_sampling

# Of the standard deviation of a step's scores. A last digit can change an int8 code, and so move a score this far.
_NEAR_TIE = 0.2
_RUNS_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 4, 48, 24


class Agreement(NamedTuple):
    same: int
    sequences: int

    def __str__(self) -> str:
        if self.same == self.sequences:
            return f"It generates the torch model's very tokens in all {self.sequences} sequences that were compared."
        return (
            f"It generates the torch model's very tokens in {self.same} of the {self.sequences} sequences that were "
            "compared. The others are of beam search, or part ways where two tokens' scores are nearly the same."
        )


def _prompts_in(batches: Iterable[Any], positions: int) -> Iterator[Prompts]:
    """The start of each batch's first row."""
    for batch in batches:
        args, kwargs = inputs_of(batch)
        ids = args[0] if args else kwargs["input_ids"]
        mask = kwargs.get("attention_mask", torch.ones_like(ids))
        half = positions // 2 or _PROMPT_TOKENS
        row = ids[:1, mask[0] != 0][:, : min(_PROMPT_TOKENS, half)].long()
        yield Prompts(row, torch.ones_like(row), min(_NEW_TOKENS, half))


def _require_near_ties(found: Tensor, expected: Tensor, scores: tuple[Tensor, ...], prompts: Prompts) -> None:
    """At the first token in which each row differs. Rows that have ended are padded alike, so no other can differ."""
    length, first_new = min(found.shape[1], expected.shape[1]), expected.shape[1] - len(scores)
    differs = found[:, :length] != expected[:, :length]
    is_sound = found.shape == expected.shape or bool(differs.any())
    for row in differs.any(1).nonzero()[:, 0]:
        place = int(differs[row].int().argmax())
        row_scores = scores[max(place - first_new, 0)][row]
        shortfall = row_scores[expected[row, place]] - row_scores[found[row, place]]
        spread = row_scores[row_scores.isfinite()].std()
        is_sound &= place >= first_new and bool(shortfall.abs() <= _NEAR_TIE * spread)
    if not is_sound:
        raise InputError(
            f"the export generates other tokens than the torch model after prompts of the shape "
            f"{list(prompts.ids.shape)}, so nothing was kept"
        )


def _same_rows(model: Any, engine: EngineModel, prompts: Prompts, beams: int) -> list[bool]:
    ids, mask, new_tokens = prompts
    call: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": new_tokens}
    settings = without_sampling(model, beams) | {"max_length": None}
    found, expected = engine.generate(**call, num_beams=beams), model.generate(**call, **settings)
    length = min(found.shape[1], expected.shape[1])
    if beams == 1 and not torch.equal(found, expected):
        scored = model.generate(**call, **settings | {"return_dict_in_generate": True, "output_scores": True})
        _require_near_ties(found, scored.sequences, scored.scores, prompts)
    return (found[:, :length] == expected[:, :length]).all(1).tolist()


@torch.no_grad()
def compare_tokens(model: Any, engine: EngineModel, generating: Generating, batches: Iterable[Any]) -> Agreement:
    """On the export's own prompts and some from the `batches`. Raises InputError if more than rounding parts them."""
    model, policy = copy_of(model, True), generating.stored.policy  # a model keeps the programs that it has captured
    of_the_run = list(islice(_prompts_in(batches, policy.positions), _RUNS_PROMPTS))
    cases = [(prompts, 1) for prompts in (*of_the_run, *generating.probes)]
    if generating.stored.serves_beams:
        widest = max(generating.probes, key=lambda prompts: (len(prompts.ids), not prompts.mask.all()))
        cases += [(prompts, max(policy.choice.beams, 2)) for prompts in (*of_the_run[:1], widest)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="transformers")  # of these lengths, which the config was not made for
        rows = [is_same for prompts, beams in cases for is_same in _same_rows(model, engine, prompts, beams)]
    return Agreement(sum(rows), len(rows))
