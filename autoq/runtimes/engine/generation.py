"""Finds the programs with which an export generates, by generating from made-up prompts that take each branch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.capture.budget import Budget
from autoq.capture.calls import Arguments
from autoq.capture.counters import Counters
from autoq.capture.errors import NotCaptured
from autoq.capture.executor import Executor, stored_weights
from autoq.capture.fused import Fused, Variant
from autoq.capture.generation.step_programs import step_block_of
from autoq.capture.rules.reshaping import TOKENS_FIRST
from autoq.capture.trees import Tree, built, count_places, counters_in, tensors_by_position
from autoq.engine.ir.dtypes import BOOL
from autoq.engine.ir.views import View
from autoq.engine.program.file import NO_GENERATION, Branch, Generation, Policy, StepBranch
from autoq.engine.program.steps import NotAStep, StepBlock
from autoq.errors import one_line
from autoq.models.batches import tensors_in
from autoq.models.copies import copy_of
from autoq.models.transformers.decoding import can_generate
from autoq.models.transformers.loops import CACHE_NAMES
from autoq.models.transformers.starts import MADE_BY_A_START, Start
from autoq.models.transformers.steps import Step
from autoq.quant.kernels.engine import Engine
from autoq.runtimes.engine.branches import Unexportable, left_to_torch
from autoq.runtimes.engine.policy import policy_of, prepared, sampling_settings
from autoq.runtimes.engine.whole import Whole

_MOST_PROGRAMS = 64  # of starts, and of steps
_MANY = 3  # rows
_STEPS = 6  # from each prompt: enough to fill a window that it nearly fills, and then to leave its padding behind
_PADDING = 3  # tokens
_USUAL_LENGTH = 17  # at least. It is beyond the _STEPS, so that an encoder's length is not taken for its decoder's.
_LONGEST_WINDOW = 1024  # that is filled, since each prompt is run several times in torch
_WINDOWS = ("sliding_window", "attention_chunk_size")


class Prompts(NamedTuple):
    ids: Tensor
    mask: Tensor
    new_tokens: int  # that are known to have programs


class Generating(NamedTuple):
    stored: Generation
    probes: list[Prompts]
    limits: list[str]  # sentences on what the model's own `generate` does, and the export's does not


class _Explored(Fused):
    """It is never out of credit for a capture."""

    def variant_for(self, *args: Any) -> tuple[Variant, Any]:
        """And the call's result. Raises Unexportable if no program without torch has served it."""
        self._budget = Budget()
        result = self(*args)
        if not isinstance(self.last, Executor):
            raise Unexportable(f"it cannot be captured as one program, since {self.last}")
        if needed := left_to_torch(self.last):
            raise Unexportable(f"it needs torch for {needed}")
        return self.variants[0], result

    def count(self, counters: Counters) -> None:
        """Otherwise its first capture would take them for constants."""
        self._counters = {**self._counters, **counters}


def _with_tokens_first(arguments: Arguments) -> None:
    """Gives the caches the layout in which they can grow, as C does before the first step."""
    back = [TOKENS_FIRST.index(axis) for axis in range(4)]
    tensors = [x.permute(TOKENS_FIRST).contiguous().permute(back) if x.dim() == 4 else x for x in arguments.tensors]
    built(arguments.spec, tensors, dict(enumerate(arguments.containers)))


def _start_branch(start: Variant, state: Arguments) -> Branch:
    """Its outputs are the logits, and then the tensors and counters of the `state` that it has given."""
    program = start.program.program
    logits, *views = tensors_by_position(start.capture.result, program.outputs)  # type: ignore[arg-type]
    places = tensors_by_position(state.spec, range(len(state.tensors)))  # type: ignore[arg-type]
    outputs: dict[Any, Any] = dict(zip(places, views, strict=True))
    for place in count_places(state.spec):
        if state.tensors[place].shape[1] != state.tensors[0].shape[1]:
            raise Unexportable("its cache counts something other than the tokens")
        outputs[place] = View.new(BOOL, (1, outputs[0].shape[1]))
    in_order: Any = logits, *(outputs[place] for place in range(len(state.tensors)))
    return Branch(replace(program, outputs=in_order), stored_weights(start.program))


class _Explorer:
    def __init__(self, whole: Whole, engine: Engine, policy: Policy, token: int) -> None:
        model = copy_of(whole.model, True)
        call = prepared(model, torch.full((1, 2), token), torch.tensor([[0, 1]]), max_new_tokens=1, max_length=None)
        given = {name: value for name, value in call.model_kwargs.items() if name not in MADE_BY_A_START}
        if unknown := [name for name, value in given.items() if next(tensors_in(value), None) is not None]:
            raise Unexportable(f"its generate prepares {', '.join(unknown)}, which an export cannot make")
        if all(call.model_kwargs.get(name) is None for name in CACHE_NAMES):
            raise Unexportable("its generate prepares no cache")
        start = Start(model, call.model_kwargs, int(call.tokens[0, 0]))
        self._cache_name, self._empty_cache = start.cache_name, Tree(call.model_kwargs[start.cache_name]).spec
        if Tree(start.new_cache()).spec != self._empty_cache:
            raise Unexportable("its generate prepares a cache of another kind than the usual one")
        self._start = _Explored(start, "", whole.settings())
        self._step = _Explored(Step(model), "", whole.settings())
        self._engine, self._policy = engine, policy
        self.starts: dict[Variant, Branch] = {}
        self.steps: dict[Variant, StepBranch] = {}
        self.blocks: dict[Variant, StepBlock] = {}
        self.serves_beams = True
        self.new_tokens = 0  # that the last prompts have got

    def _add_step(self, variant: Variant) -> None:
        describe = partial(step_block_of, variant.kind.spec, variant.capture, declarations=self._engine.declarations)
        try:
            step = describe(variant.program.program)
        except NotAStep as why:
            raise Unexportable(f"its step cannot be repeated without torch, since {why}") from None
        if len(self.steps) == _MOST_PROGRAMS:
            raise Unexportable(f"its steps take more than {_MOST_PROGRAMS} branches")
        self.steps[variant] = StepBranch(variant.program.program, stored_weights(variant.program), describe)
        self.blocks[variant] = step

    def generate(self, ids: Tensor, mask: Tensor, new_tokens: int) -> None:
        """Raises Unexportable, or whatever the model does."""
        self.new_tokens = 0
        start, (logits, tokens, model_kwargs) = self._start.variant_for(ids, mask)
        self._step.count(counters_in(self._empty_cache, Tree(model_kwargs[self._cache_name]).spec))
        if start not in self.starts:
            if len(self.starts) == _MOST_PROGRAMS:
                raise Unexportable(f"its prompts take more than {_MOST_PROGRAMS} branches")
            self.starts[start] = _start_branch(start, self._step.arguments(tokens, model_kwargs))
        if self._policy.continues_prompts:
            _with_tokens_first(self._step.arguments(tokens, model_kwargs))
        for self.new_tokens in range(1, new_tokens):
            tokens = torch.cat([tokens, logits.argmax(-1, keepdim=True)], 1)
            step, logits = self._step.variant_for(tokens, model_kwargs)
            if step not in self.steps:
                self._add_step(step)
            self.serves_beams &= len(ids) == 1 or self.blocks[step].serves_beams
        self.new_tokens = new_tokens


def _windows(model: Any) -> list[int]:
    config = model.config.get_text_config(decoder=True)
    return sorted({size for name in _WINDOWS if isinstance(size := getattr(config, name, None), int) and size > 0})


def _lengths(model: Any, windows: list[int], positions: int) -> list[int]:
    """Capture takes axes of equal sizes for one, so the first length is unlike any size of the model's."""
    sizes = {value for value in vars(model.config.get_text_config(decoder=True)).values() if isinstance(value, int)}
    primes = (n for n in count(_USUAL_LENGTH) if all(n % factor for factor in range(2, n)))
    usual = next(n for n in primes if sizes.isdisjoint((n, n + 1)))
    if positions:
        usual = min(usual, max(positions - _STEPS, 2))
    around_windows = [window + shift for window in windows for shift in (-3, -2, -1, 0, 1, 2)]
    return [length for length in dict.fromkeys([usual, *around_windows, 3, 2, 1]) if length > 0]


def _prompts(tokens: Tensor, lengths: list[int], pads_left: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Those for one row come first, as their programs must."""
    for rows, is_padded, length in product((1, _MANY), (False, True), lengths):
        if is_padded and length == 1:
            continue
        ids = tokens[torch.arange(rows * length) % len(tokens)].view(rows, length)
        mask = torch.ones_like(ids)
        if is_padded:
            mask[0, : min(_PADDING, length - 1)] = 0
        yield ids, mask if pads_left else mask.flip(1)


def _limits(model: Any, explorer: _Explorer) -> Iterator[str]:
    if sampling := sampling_settings(model):
        settings = ", ".join(f"{name}={value}" for name, value in sampling.items())
        yield (
            f"The model's generation config samples ({settings}). The export applies none of those settings: it takes "
            "the likeliest token unless it is called with temperature, top_k or top_p."
        )
    if not explorer.serves_beams:
        yield "It has no beam search, since this model's beams cannot share a cache."
    for window in _windows(model):
        if window > _LONGEST_WINDOW:
            yield f"It may stop with an error at a length of {window}, where the model's window is full."


def _generating(whole: Whole, engine: Engine, tokens: Tensor) -> Generating:
    model: Any = whole.model
    token = int(tokens[0])
    policy = policy_of(model, token)
    explorer = _Explorer(whole, engine, policy, token)
    windows = [window for window in _windows(model) if window <= _LONGEST_WINDOW]
    new_tokens = 1 + _STEPS + (0 if policy.continues_prompts else max(windows, default=0))
    probes: list[Prompts] = []
    gaps: dict[str, str] = {}
    for ids, mask in _prompts(tokens, _lengths(model, windows, policy.positions), policy.continues_prompts):
        room = policy.positions - ids.shape[1] * policy.continues_prompts + 1 if policy.positions else new_tokens
        if room < 1:
            continue
        try:
            explorer.generate(ids, mask, min(new_tokens, room))
        except Exception as error:  # each model has its own way to refuse a size
            why = str(error) if isinstance(error, Unexportable) else f"the model fails ({one_line(error)})"
            if not probes:
                raise Unexportable(why) from error
            padded = "padded " if not mask.all() else ""
            gaps.setdefault(
                why, f"token {explorer.new_tokens + 1} after {padded}prompts of the shape {list(ids.shape)}"
            )
        if explorer.new_tokens:
            probes.append(Prompts(ids, mask, explorer.new_tokens))
    if policy.choice.beams > 1 and not explorer.serves_beams:
        raise Unexportable("its generation config sets num_beams, and its beams cannot share a cache")
    copying_last = sorted(explorer.steps, key=lambda variant: explorer.blocks[variant].copies_caches)
    steps = [explorer.steps[variant] for variant in copying_last]
    limits = [
        *_limits(model, explorer),
        *(f"It has no program for {place}, where {why}." for why, place in gaps.items()),
    ]
    return Generating(Generation(list(explorer.starts.values()), steps, policy, explorer.serves_beams), probes, limits)


def _ordinary_tokens(model: Any) -> Tensor:
    """The same on each export, and none of the user's."""
    own = model.generation_config
    special = {
        int(token) for name in ("pad", "eos") for token in torch.tensor(getattr(own, f"{name}_token_id") or 0).view(-1)
    }
    drawn = torch.randperm(model.get_input_embeddings().weight.shape[0], generator=torch.Generator().manual_seed(0))
    return torch.tensor([token for token in drawn[:256].tolist() if token not in special])


@torch.no_grad()
def generating_of(whole: Whole, engine: Engine) -> Generating | str:
    """Or why the export cannot generate."""
    model: nn.Module = whole.model
    if not can_generate(model):
        return NO_GENERATION
    if model.main_input_name != "input_ids":
        return f"its model generates from {model.main_input_name}, and an export only from input_ids"
    try:
        return _generating(whole, engine, _ordinary_tokens(model))
    except (Unexportable, NotCaptured) as why:
        return str(why)
