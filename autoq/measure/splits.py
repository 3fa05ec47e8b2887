"""Reads the user's batches once and keeps them, so that every model sees the same rows in the same order."""

import hashlib
import random
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoq.errors import InputError
from autoq.quant.batches import cloned, is_empty, map_tensors, rows_of, target_of, tensors_in

_IN_MEMORY = 32 * 2**20


class Shelf:
    """Holds values in memory up to a limit, and the rest in temporary files."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._files: dict[int, Path] = {}
        self._folder: Path | None = None
        self._bytes = 0

    def add(self, value: Any) -> int:
        index = len(self._items)
        self._bytes += sum(tensor.nbytes for tensor in tensors_in(value))
        if self._bytes > _IN_MEMORY:
            if self._folder is None:
                self._folder = Path(tempfile.mkdtemp(prefix="autoq-batches-"))
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            # Only the tensors go to disk: the objects around them need not be picklable.
            self._files[index] = self._folder / str(index)
            moved: list[Tensor] = []

            def stand_in(tensor: Tensor) -> Tensor:
                moved.append(tensor)
                return torch.tensor(len(moved) - 1)

            value = map_tensors(stand_in, value)
            torch.save(moved, self._files[index])
        self._items.append(value)
        return index

    def __getitem__(self, index: int) -> Any:
        if index not in self._files:
            return self._items[index]
        moved = torch.load(self._files[index])
        return map_tensors(lambda place: moved[int(place)], self._items[index])


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _row_digests(batch: Any, rows: int) -> list[bytes]:
    """One for each row's inputs, whatever it was padded to. One for the whole batch if it has no such rows."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    labels = {id(tensor) for tensor in tensors_in(target_of(batch))}
    inputs = [tensor for tensor in tensors_in(batch) if id(tensor) not in labels]
    by_row = [tensor for tensor in inputs if tensor.dim() and len(tensor) == rows]
    digests = [hashlib.blake2b(digest_size=12) for _ in range(rows if by_row else 1)]
    for row, digest in enumerate(digests):
        for tensor in by_row or inputs:
            padded = isinstance(mask, Tensor) and by_row and tensor.shape == mask.shape
            digest.update(raw_bytes(tensor[row][mask[row] != 0] if padded else tensor[row] if by_row else tensor))  # type: ignore[index]
    return [digest.digest() for digest in digests]


@dataclass(frozen=True)
class _Entry:
    index: int
    rows: int
    digests: list[bytes]
    checksum: bytes


@dataclass(frozen=True)
class Batches:
    shelf: Shelf
    entries: list[_Entry]

    @classmethod
    def read(cls, name: str, batches: Iterable[Any]) -> "Batches":
        if isinstance(batches, Tensor | Mapping | str) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            raise InputError(f"{name}: expected an iterable of batches, found {type(batches).__name__}; try [batch]")
        shelf, entries = Shelf(), []
        for batch in batches:
            if is_empty(batch):
                continue
            batch, checksum = cloned(batch), hashlib.sha256()
            for tensor in tensors_in(batch):
                checksum.update(f"{tensor.dtype}{tensor.shape}".encode())
                checksum.update(raw_bytes(tensor))
            rows = rows_of(batch)
            entries.append(_Entry(shelf.add(batch), rows, _row_digests(batch, rows), checksum.digest()))
        if not entries:
            raise InputError(f"{name}: there are no batches, or all are empty")
        return cls(shelf, entries)

    def __iter__(self) -> Iterator[Any]:
        return (self.shelf[entry.index] for entry in self.entries)

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)

    def checksum(self) -> str:
        return hashlib.sha256(b"".join(entry.checksum for entry in self.entries)).hexdigest()

    def shared_rows(self, other: "Batches") -> int:
        theirs = {digest for entry in other.entries for digest in entry.digests}
        return sum(digest in theirs for entry in self.entries for digest in entry.digests)

    def sample(self, rows: int) -> tuple["Batches", "Batches"]:
        """Whole batches in a fixed random order until there are `rows` rows, and the other batches."""
        order = random.Random(0).sample(self.entries, len(self.entries))
        count = taken = 0
        while count < len(order) and taken < rows:
            taken += order[count].rows
            count += 1
        return Batches(self.shelf, order[:count]), Batches(self.shelf, order[count:])

    def halves(self) -> tuple["Batches", "Batches"]:
        if len(self.entries) > 1:
            first, rest = self.sample(self.rows // 2)
            if not rest.entries:
                return Batches(self.shelf, first.entries[:-1]), Batches(self.shelf, first.entries[-1:])
            return first, rest
        batch, rows = next(iter(self)), self.rows
        if rows < 2 or any(not tensor.dim() or len(tensor) != rows for tensor in tensors_in(batch)):
            raise InputError("validation: one batch like this cannot be split; pass a holdout, or more batches")
        even, odd = (map_tensors(lambda t, start=start: t[start::2], batch) for start in (0, 1))  # type: ignore[misc]
        return Batches.read("validation", [even]), Batches.read("holdout", [odd])


@dataclass(frozen=True)
class Splits:
    calibration: Batches
    validation: Batches
    holdout: Batches
    first: Any  # the first validation batch as it was given

    @classmethod
    def read(cls, calibration: Iterable[Any], validation: Iterable[Any], holdout: Iterable[Any] | None) -> "Splits":
        seen = Batches.read("calibration", calibration)
        tuned = seen if validation is calibration else Batches.read("validation", validation)
        first = next(iter(tuned))
        if holdout is None:
            return cls(seen, *tuned.halves(), first)
        return cls(seen, tuned, tuned if holdout is validation else Batches.read("holdout", holdout), first)

    def leaks(self) -> list[str]:
        return [
            f"{count} of the {self.holdout.rows} holdout rows also appear in the {name} data, "
            "so the verdict may be too hopeful."
            for name, batches in (("calibration", self.calibration), ("validation", self.validation))
            if (count := self.holdout.shared_rows(batches))
        ]
