"""What a worker measures of a language model, in the same way for every tool."""

import math
import time
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_WARMING_PROMPT, _WARMING_TOKENS = 64, 4


class Variant(NamedTuple):
    """A tool's file, and how it is run."""

    file: Path
    threads: int
    context: int  # the most tokens that the cache must hold
    settings: tuple[tuple[str, Any], ...] = ()


class Session(ABC):
    """One variant, loaded."""

    warms_each_length = True  # whether it compiles or allocates on its first prompt of each length

    @abstractmethod
    def logits(self, ids: list[int]) -> np.ndarray:
        """Of every position."""

    @abstractmethod
    def prefill_seconds(self, prompt: list[int]) -> float:
        """From an empty cache to the first token."""

    @abstractmethod
    def decoding_seconds(self, prompt: list[int], count: int) -> float:
        """For that many greedy tokens after the first."""


class SteppedSession(Session):
    """A tool that is called for each token. Its cache is rewound, so a long prompt is not run again for each round."""

    _prompt: list[int] | None = None  # the one in the cache

    @abstractmethod
    def run(self, ids: list[int], start: int, every_logit: bool = False) -> np.ndarray:
        """Logits. `start` is the first id's position, and 0 empties the cache."""

    @abstractmethod
    def rewind(self, prompt: list[int]) -> None:
        """Leaves only the prompt in the cache."""

    def logits(self, ids: list[int]) -> np.ndarray:
        self._prompt = None
        return self.run(ids, 0, every_logit=True)

    def prefill_seconds(self, prompt: list[int]) -> float:
        start = time.perf_counter()
        self._first_token, self._prompt = int(self.run(prompt, 0).argmax()), prompt
        return time.perf_counter() - start

    def decoding_seconds(self, prompt: list[int], count: int) -> float:
        if prompt != self._prompt:
            self.prefill_seconds(prompt)
        self.rewind(prompt)
        token, start = self._first_token, time.perf_counter()
        for position in range(len(prompt), len(prompt) + count):
            token = int(self.run([token], position).argmax())
        return time.perf_counter() - start


class Sessions:
    """A tool's sessions. Each is loaded and warmed up before it is first timed."""

    def __init__(self, kind: type[Session]) -> None:
        self._loaded = cache(kind)
        self._warm: set[tuple[Variant, int]] = set()

    def warmed(self, variant: Variant, prompt: list[int]) -> Session:
        session = self._loaded(variant)
        if not session.warms_each_length:
            prompt = prompt[:_WARMING_PROMPT]
        if (variant, len(prompt)) not in self._warm:
            session.decoding_seconds(prompt, _WARMING_TOKENS)
            self._warm.add((variant, len(prompt)))
        return session

    def perplexity(self, variant: Variant, windows: np.ndarray) -> float:
        losses = []
        for ids in windows:
            logits = self._loaded(variant).logits(ids.tolist())[:-1]
            logits = logits - logits.max(1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]])
        return math.exp(np.mean(losses, dtype=np.float64))

    def prefill_seconds(self, variant: Variant, prompt: list[int]) -> float:
        return self.warmed(variant, prompt).prefill_seconds(prompt)

    def decoding_seconds(self, variant: Variant, prompt: list[int], count: int) -> float:
        return self.warmed(variant, prompt).decoding_seconds(prompt, count)
