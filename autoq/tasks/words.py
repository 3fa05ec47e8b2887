"""Splits a request's text into words, as the words of the tagged data were split."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from autoq.measure.metrics.writing import UNSPACED

_SEGMENTED_SHARE = 0.1  # data that is tagged by characters has a few longer words too
_POSSESSIVE = re.compile(r"(?<=.)['’][sS]$")


def _is_letter(character: str) -> bool:
    """Unlike \\w, this takes in the marks with which Indic scripts write their vowels."""
    return unicodedata.category(character)[0] in "LMN" or character in "_\u200c\u200d"


class WordSplitter(NamedTuple):
    joiners: str = ""  # the punctuation that the data's words have between letters, as in well-known and 3.5
    segmented: bool = False  # it has words of several characters in a script without spaces

    @classmethod
    def like(cls, words: Iterable[str]) -> "WordSplitter":
        distinct = set(words)
        joiners = {
            word[place]
            for word in distinct
            for place in range(1, len(word) - 1)
            if unicodedata.category(word[place])[0] in "PS"
            and _is_letter(word[place - 1])
            and _is_letter(word[place + 1])
        }
        lengths = [len(cls().spans(word)) for word in distinct if re.fullmatch(f"{UNSPACED}+", word)]
        return cls("".join(sorted(joiners)), sum(length > 1 for length in lengths) > _SEGMENTED_SHARE * len(lengths))

    def _kind(self, character: str, by_character: bool) -> str:
        if character.isspace():
            return " "
        if unicodedata.category(character)[0] == "M":
            return "m"
        if not _is_letter(character):
            return "j" if character in self.joiners else "p"
        return "c" if by_character and re.match(UNSPACED, character) else "l"

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Each word's start and end."""
        by_character = not (self.segmented and re.search(f"{UNSPACED} {UNSPACED}", text))
        # A letter stands for each character: letter, mark, joiner, other punctuation, or a word by itself.
        kinds = "".join(self._kind(character, by_character) for character in text)
        spans: list[tuple[int, int]] = []
        for match in re.finditer(r"l[lm]*(?:jl[lm]*)*|\Sm*", kinds):
            start, end = match.span()
            if spans and spans[-1][1] == start and text[start:end] == "." and _is_initials(text[slice(*spans[-1])]):
                spans[-1] = spans[-1][0], end
            elif possessive := _POSSESSIVE.search(text[start:end]):
                spans += [(start, start + possessive.start()), (start + possessive.start(), end)]
            else:
                spans.append((start, end))
        return spans


def _is_initials(word: str) -> bool:
    """Such as U.S, whose last full stop is a part of it."""
    return bool(re.fullmatch(r"[^\W\d](\.[^\W\d])+", word))
