"""Chooses the next tokens from logits, in C. c/choice/chooser.h defines the settings and the rules."""

import ctypes
import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from autoq.engine.native.jobs import Declarations, Pointer
from autoq.engine.native.library import Library, NotFinite

RuleKind = Literal["bans_tokens", "forces_tokens", "bans_phrase", "bans_ngrams", "penalizes_repeats", "normalizes"]
RuleOrigin = Literal["from_start", "from_prompt_end", "from_max_length"]
BeamStop = Literal["when_unlikely_to_improve", "when_enough_have_ended", "when_unable_to_improve"]

_LOWEST_WORD, _HIGHEST_WORD = -(2**63), 2**63 - 1
_REASON_BYTES = 256


@dataclass(frozen=True)
class Rule:
    """Changes a row's scores while `first` <= the rows' length, counted from `origin`, <= `last`."""

    kind: RuleKind
    numbers: tuple[int, ...] = ()
    origin: RuleOrigin = "from_start"
    first: int = _LOWEST_WORD
    last: int = _HIGHEST_WORD
    penalty: float = 1.0


@dataclass(frozen=True)
class ChoiceSettings:
    rows: int  # the sequences times the beams
    vocabulary: int
    max_length: int  # with the prompt
    ends: tuple[int, ...] = ()
    pad: int = 0
    rules: tuple[Rule, ...] = ()
    temperature: float = 0.0  # 0 takes the highest score
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    beams: int = 1
    returned: int = 1
    length_penalty: float = 1.0
    stop: BeamStop = "when_unlikely_to_improve"


class _Progress(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "length", "vocabulary", "is_finished", "stride")),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("tokens", "parents")),
    )


_declarations_of = functools.cache(Declarations)


def rule_words(rules: Iterable[Rule], declarations: Declarations) -> np.ndarray:
    """As C reads them. They hold no address, so they can be stored."""
    words: list[int] = []
    for rule in rules:
        fields = dict(vars(rule))
        numbers = fields.pop("numbers")
        words += [*declarations.words("ChoiceRule", fields | {"count": len(numbers)}), *numbers]
    return np.array(words, np.int64)


class Chooser:
    """Holds the sequences, from their `prompts` on. Raises ValueError for settings that are out of range."""

    def __init__(self, library: Library, settings: ChoiceSettings, prompts: np.ndarray) -> None:
        if prompts.ndim != 2 or len(prompts) != settings.rows:
            raise ValueError(f"the prompts must be {settings.rows} rows of tokens, but have the shape {prompts.shape}")
        prompts = prompts.astype(np.int64, order="C", casting="safe", copy=False)
        self.settings = settings
        self._library = library
        self._prompt_length = prompts.shape[1]

        declarations = _declarations_of(library)
        ends, rules = np.array(settings.ends, np.int64), rule_words(settings.rules, declarations)
        arrays = {"ends": ends, "end_count": len(ends), "rules": rules, "rule_words": len(rules)}
        seed = ctypes.c_int64(settings.seed).value  # its low 64 bits
        words = declarations.words("ChoiceSettings", vars(settings) | arrays | {"seed": seed})
        struct = np.array([word.target.ctypes.data if isinstance(word, Pointer) else word for word in words], np.int64)

        self.handle = ctypes.c_void_p()
        reason = ctypes.create_string_buffer(_REASON_BYTES)
        status = library.c.new_chooser(
            struct.ctypes.data, prompts.ctypes.data, self._prompt_length, ctypes.byref(self.handle), reason
        )
        if reason.value:
            raise ValueError(f"tokens cannot be chosen with these settings: {reason.value.decode()}")
        if status:
            raise library.failure(status)
        weakref.finalize(self, library.c.free_chooser, self.handle).atexit = False  # a daemon thread may still use it
        self._progress = _Progress.from_address(library.c.chooser_progress(self.handle))

    @property
    def is_finished(self) -> bool:
        return bool(self._progress.is_finished)

    @property
    def length(self) -> int:
        """Of each row so far, with its prompt."""
        return self._progress.length

    @property
    def tokens(self) -> np.ndarray:
        """A copy of the rows so far."""
        progress = self._progress
        return np.ctypeslib.as_array(progress.tokens, (progress.rows, progress.stride))[:, : progress.length].copy()

    @property
    def parents(self) -> np.ndarray | None:
        """The row that each row continued in the last choice. None without beams."""
        progress = self._progress
        return np.array(progress.parents[: progress.rows], np.int64) if progress.parents else None

    def choose(self, logits: np.ndarray) -> None:
        """Appends a token to every row."""
        shape = (self.settings.rows, self.settings.vocabulary)
        if logits.shape != shape:
            raise ValueError(f"the logits must have the shape {shape}, not {logits.shape}")
        if self.is_finished:
            raise ValueError("every sequence has ended, so no more tokens can be chosen")
        if logits.dtype != np.float32 or logits.strides[1] != logits.itemsize or not logits.flags.aligned:
            logits = np.array(logits, np.float32, order="C")
        if status := self._library.c.choose_tokens(self.handle, logits.ctypes.data, logits.strides[0] // 4):
            failure = self._library.failure(status)
            if isinstance(failure, NotFinite):
                raise NotFinite("no token can be chosen: a row's scores hold NaN or infinity, or rule out every token")
            raise failure

    def result(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The sequences, padded to one length. With beams they are each prompt's best, and come with their scores."""
        sequences, scores, _ = self._read()
        return sequences, scores if self.settings.beams > 1 else None

    def beam_indices(self) -> np.ndarray | None:
        """For each new token of the result, the row that it continued, or -1 for padding. None without beams."""
        return self._read()[2] if self.settings.beams > 1 else None

    def _read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count = self.settings.rows // self.settings.beams * self.settings.returned
        length = self._library.c.chosen_length(self.handle)
        sequences = np.empty((count, length), np.int64)
        scores = np.empty(count, np.float32)
        parents = np.empty((count, length - self._prompt_length), np.int32)
        self._library.c.read_chosen(self.handle, sequences.ctypes.data, scores.ctypes.data, parents.ctypes.data)
        return sequences, scores, parents
