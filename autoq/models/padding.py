"""Which tokens are real, and which only pad a row to its batch's length."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn

from autoq.models.batches import PARTS, inputs_of, target_of

_TORCH_MASKS = "src_key_padding_mask", "tgt_key_padding_mask"  # true, or minus infinity, at padding


class Tokens(NamedTuple):
    real: Tensor  # booleans, as [rows, tokens]
    rows_first: bool = True  # torch's transformers put the tokens' axis first unless they are told otherwise

    def of(self, positions: tuple[int, ...]) -> Tensor | None:
        """For a tensor with these axes before its channels, if they are the tokens. Some models flatten them."""
        real = self.real if self.rows_first else self.real.T
        if positions == real.shape:
            return real
        if positions == real.T.shape:
            return real.T
        return real.flatten() if positions == (real.numel(),) else None


def _is_matrix(value: Any) -> TypeGuard[Tensor]:
    """Inner modules get masks with more axes, which say who attends to whom."""
    return isinstance(value, Tensor) and value.dim() == 2


def _from_attention_mask(mask: Any) -> Tokens | None:
    # One that is added to the scores, or that marks the padding, has zeros where an ordinary one has ones. Its longest
    # row is then all zeros.
    if not _is_matrix(mask) or bool((mask < 0).any()) or not bool(mask.any(1).all()):
        return None
    return Tokens(mask != 0)


def answered_tokens(batch: Any, has_decoder: bool) -> Tokens | None:
    """Those for which the model has outputs: in an encoder-decoder, the decoder's."""
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping):
        given: Mapping[str, Any] = batch[0]
    elif isinstance(batch, Mapping) and PARTS not in batch:
        given = inputs_of(batch)[1]
    else:
        return None
    if "decoder_attention_mask" in given:
        return _from_attention_mask(given["decoder_attention_mask"])
    if has_decoder or "decoder_input_ids" in given:
        labels = target_of(batch)
        return Tokens(labels >= 0) if _is_matrix(labels) else None
    return _from_attention_mask(given.get("attention_mask"))


class _Scope(NamedTuple):
    """What is known while one module runs."""

    tokens: Tokens | None
    memory: Tensor | None = None  # the encoder's output, which a decoder reads beside its own tokens
    memory_tokens: Tokens | None = None


class PaddingWatch:
    """Follows the masks that a model's modules are called with, so that each layer goes by the nearest."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._scopes = [_Scope(None)]
        self._answered: Tokens | None = None

    def begin(self, batch: Any, has_decoder: bool) -> None:
        self._answered = answered_tokens(batch, has_decoder)
        self._scopes = [_Scope(self._answered)]

    def real_positions(self, x: Tensor, positions: tuple[int, ...]) -> Tensor | None:
        """Of the input of the layer that is about to run. None if no mask is known for it."""
        scope = self._scopes[-1]
        tokens = scope.memory_tokens if x is scope.memory else scope.tokens
        return tokens.of(positions) if tokens else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._model.modules():
                if module._modules and inspect.ismethod(module.forward):
                    enter = partial(self._enter, list(inspect.signature(module.forward).parameters))
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, names: list[str], module: nn.Module, args: tuple, kwargs: dict) -> None:
        given = dict(zip(names, args, strict=False)) | kwargs
        outer = self._scopes[-1]
        if "decoder_input_ids" in names:  # its `attention_mask` is the encoder's, which is given it in turn
            scope = _Scope(_from_attention_mask(given.get("decoder_attention_mask")) or self._answered)
        elif masks := [given[name] for name in _TORCH_MASKS if _is_matrix(given.get(name))]:
            rows_first = all(getattr(part, "batch_first", True) for part in module.modules())
            scope = _Scope(Tokens(masks[0] == 0, rows_first), given.get("memory"))
            if _is_matrix(mask := given.get("memory_key_padding_mask")):
                scope = scope._replace(memory_tokens=Tokens(mask == 0, rows_first))
        else:
            scope = outer._replace(tokens=_from_attention_mask(given.get("attention_mask")) or outer.tokens)
            memory = given.get("encoder_hidden_states")
            if memory is not None and memory is not outer.memory:
                scope = _Scope(scope.tokens, memory, _from_attention_mask(given.get("encoder_attention_mask")))
        self._scopes.append(scope)

    def _leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        if len(self._scopes) > 1:  # a hook before this one may have raised
            self._scopes.pop()
