"""Finds the model's class for a label, which may be an id, a name, or an id of the data's own numbering."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from autoq.errors import InputError, nearest

Where = Callable[[int], str]  # names the file and row of the label at that place
_SHORTEST_ABBREVIATION = 3
_NEARLY_ALL = 0.9


def number_in(text: str) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(text.strip().lower(), text))
    except ValueError:
        return math.nan


def _plain(text: str) -> str:
    """A whole number may have been saved as 1.0."""
    words = " ".join(text.replace("_", " ").casefold().split())
    return words.removesuffix(".0") if words.removesuffix(".0").isdecimal() else words


def are_unnamed(names: Sequence[str]) -> bool:
    """Whether these are the names that transformers makes up for a model that was given none."""
    return all(name == f"LABEL_{index}" for index, name in enumerate(names))


class Classes:
    """`meanings` has the class name that each of the data's labels stands for, where the file or the config says."""

    def __init__(self, names: Mapping[int, str], meanings: Mapping[str, str] = MappingProxyType({})) -> None:
        self.names = {index: str(name) for index, name in sorted(names.items())}
        self._whole, self._synonyms = defaultdict(set), defaultdict(set)
        for index, name in self.names.items():
            self._whole[_plain(name)].add(index)
            for synonym in name.split(","):  # as in ImageNet's "tench, Tinca tinca"
                self._synonyms[_plain(synonym)].add(index)
        self.meanings = {_plain(label): name for label, name in meanings.items()}
        self._meant = self._matched()

    def _by_name(self, text: str) -> set[int]:
        exact = {index for index in self._whole.get(_plain(text), ()) if self.names[index] == text.strip()}
        return exact or self._whole.get(_plain(text)) or self._synonyms.get(_plain(text), set())

    def named(self, text: str) -> int | None:
        """The one class that has this name."""
        return min(ids) if len(ids := self._by_name(text)) == 1 else None

    def _by_id(self, text: str) -> set[int]:
        return {int(number)} if (number := number_in(text)) in self.names else set()

    def _by_abbreviation(self, text: str) -> set[int]:
        pairs = {index: sorted([_plain(text), _plain(name)], key=len) for index, name in self.names.items()}
        return {
            i for i, (short, long) in pairs.items() if len(short) >= _SHORTEST_ABBREVIATION and long.startswith(short)
        }

    def _matched(self) -> dict[str, set[int]]:
        """The classes that each label with a meaning could be."""
        in_place = {label: self._by_id(label) for label in self.meanings}
        named = {label: self._by_name(name) for label, name in self.meanings.items()}
        named = {label: ids & in_place[label] or ids for label, ids in named.items()}  # ImageNet has two cranes
        if all(named.values()):
            return named
        says_nothing = all(label == _plain(name).removeprefix("label ") for label, name in self.meanings.items())
        if says_nothing or are_unnamed([*self.names.values()]):
            return in_place
        if len(named) != len(self.names):
            return named
        agreeing = [ids == in_place[label] for label, ids in named.items() if ids]
        if all(agreeing) and len(agreeing) >= _NEARLY_ALL * len(named):  # the same list, with a few spelt otherwise
            return in_place
        shortened = {label: ids or self._by_abbreviation(self.meanings[label]) for label, ids in named.items()}
        one_each = sorted(map(sorted, shortened.values())) == [[index] for index in self.names]
        return shortened if one_each else named

    def _readings(self, texts: Sequence[str], where: Where, are_names: bool) -> list[set[int]]:
        by_name, by_id = [*map(self._by_name, texts)], [*map(self._by_id, texts)]
        if not all(by_name):
            return [ids or named for ids, named in zip(by_id, by_name, strict=True)]
        if not are_names and all(by_id) and by_name != by_id and all(_plain(text).isdecimal() for text in texts):
            raise InputError(
                f"{where(0)}: these labels are both ids and names of the model's classes, and mean different ones. "
                "Give the class name that each stands for in data.classes, as in {1: '1', 2: '2'}"
            )
        return by_name

    def _unknown(self, text: str) -> str:
        if (meaning := self.meanings.get(_plain(text))) is not None:
            return (
                f'the label {text} stands for "{meaning}", which is no class of the model'
                f"{nearest(meaning, self.names.values())}. List the model's name for each id in data.classes"
            )
        if number_in(text) == -1:
            return "the label -1 marks a row that has none; use a labelled split, or set data.label to null"
        advice = "" if not are_unnamed([*self.names.values()]) else ". List the classes in order in data.classes"
        return (
            f'the label "{text}" is neither an id from 0 to {len(self.names) - 1} '
            f"nor a class name{nearest(text, self.names.values())}{advice}"
        )

    def ids(self, texts: Sequence[str], where: Where, are_names: bool = False) -> list[int]:
        """`are_names` settles labels that could be ids as well, as a folder's name does."""
        first = {text: place for place, text in reversed([*enumerate(texts)])}
        distinct = sorted(first, key=first.__getitem__)
        readings = {text: self._meant[_plain(text)] for text in distinct if _plain(text) in self._meant}
        if others := [text for text in distinct if text not in readings]:
            if any(label.isdecimal() for label in self.meanings):  # the ids are the data's, not the model's
                readings |= {text: self._by_name(text) for text in others}
            else:
                readings |= zip(
                    others, self._readings(others, lambda _: where(first[others[0]]), are_names), strict=True
                )
        for text in distinct:
            if len(ids := readings[text]) > 1:
                raise InputError(
                    f'{where(first[text])}: the label "{text}" could be any of the classes {sorted(ids)}; use ids'
                )
            if not ids:
                raise InputError(f"{where(first[text])}: {self._unknown(text)}")
        return [min(readings[text]) for text in texts]
