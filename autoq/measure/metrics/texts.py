"""Metrics of generated text, by sacrebleu and jiwer."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from autoq.errors import InputError, require
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.metrics.writing import characters_of, words_of
from autoq.measure.outputs import Head, answers_in
from autoq.models.batches import target_of

_LONGEST_WORD = 24  # characters. A whole text of more, with no space, is a code or a sequence.


class TextScoring(Scoring):
    """With no labels, the right texts are the float model's."""

    needs_labels = False
    exponent = 0.5

    def reading(self, head: Head, seen: Iterable[tuple[Any, Any]] = ()) -> Self:
        own = super().reading(head, seen)
        if head.decoder:
            own.generates, own.head = True, replace(head, outputs=())
        return own

    def texts(self, output: Any) -> list[str]:
        found = [] if self.head.outputs and not isinstance(output, np.ndarray) else answers_in(output)
        if not (found and all(isinstance(text, str) for text in found)):
            raise InputError(
                f'metric: "{self.name}" compares texts. It takes an encoder-decoder model whose checkpoint has its '
                "tokenizer, or a forward= that returns texts; for token ids, use agreement"
            )
        return found

    def target(self, batch: Any, float_output: Any) -> Any:
        labels = target_of(batch)
        return self.texts(float_output) if labels is None else answers_in(labels)


class Chrf(TextScoring):
    """Of the whole corpus, from 0 to 100. A row counts each order's n-grams: found, wanted and matching."""

    name = "chrf"
    _BETA = 2

    def rows(self, output: Any, target: Any) -> np.ndarray:
        metric = require("sacrebleu", "tasks").CHRF(beta=self._BETA)
        return np.array(metric._extract_corpus_statistics(self.texts(output), [list(target)]), float)

    def value(self, sums: np.ndarray) -> np.ndarray:
        """sacrebleu's formula, for many resamples at once."""
        found, wanted, matching = (sums[..., place::3] for place in range(3))
        counted = (found > 0) & (wanted > 0)
        precision, recall = (
            (counted * matching / np.maximum(own, 1e-300)).sum(-1) / counted.sum(-1).clip(1) for own in (found, wanted)
        )
        weight = self._BETA**2
        return 100 * (1 + weight) * precision * recall / np.maximum(weight * precision + recall, 1e-300)

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        longest = np.repeat(rows[:, 1::3].max(0), 3)
        return longest, longest * np.tile([1, 1, 0], len(longest) // 3)


class Wer(TextScoring):
    """The word error rate, in lower case and without punctuation. Text without spaces is scored by characters."""

    name = "wer"
    higher_is_better = False

    def _units(self, wanted: str, heard: str) -> tuple[list[str], list[str]]:
        words = words_of(wanted)
        split = characters_of if len(words) == 1 and len(words[0]) > _LONGEST_WORD else words_of
        return split(wanted), split(heard)

    def rows(self, output: Any, target: Any) -> np.ndarray:
        """A row has its errors, and the length of its right text."""
        jiwer, rows = require("jiwer", "tasks"), []
        plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
        for wanted, heard in zip(target, self.texts(output), strict=True):
            units = self._units(plain(wanted), plain(heard))
            edits = jiwer.process_words(*(" ".join(unit.replace(" ", "_") for unit in side) for side in units))
            rows.append((edits.substitutions + edits.deletions + edits.insertions, len(units[0])))
        return np.array(rows, float)

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.array([0, rows[:, 1].max()]), np.full(2, rows[:, 1].max())


class Cer(Wer):
    """The character error rate, in lower case and without punctuation."""

    name = "cer"

    def _units(self, wanted: str, heard: str) -> tuple[list[str], list[str]]:
        return characters_of(wanted), characters_of(heard)
