"""Reads the user's batches once and keeps them, so that every model sees the same rows in the same order."""

import hashlib
import random
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoq.errors import InputError, nearest
from autoq.measure.rows import checksum_of, checksum_of_rows, digests_of, with_rows
from autoq.models.batches import cloned, is_empty, map_tensors, rows_of, tensors_in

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


@dataclass(frozen=True)
class Entry:
    """What is known of one batch. `columns` are what slices or groups its rows, which the model is not given."""

    index: int
    rows: int
    digests: list[bytes]
    checksum: bytes
    columns: Mapping[str, list[str]]
    groups: list[bytes] | None  # a fingerprint of each row's


@dataclass(frozen=True)
class Columns:
    """Keys of the batches."""

    group: str | None = None
    slices: tuple[str, ...] = ()
    inputs: Collection[str] = ()  # those that the model takes too
    prepare: Callable[[Any], Any] = lambda batch: batch  # for what is left of a batch

    def taken_from(self, batch: Any, split: str) -> tuple[Any, dict[str, list[str]]]:
        found = {}
        for name in filter(None, (self.group, *self.slices)):
            if not (isinstance(batch, Mapping) and name in batch):
                if split == "calibration":
                    continue
                known = nearest(name, map(str, batch)) if isinstance(batch, Mapping) else "; make each batch a dict"
                raise InputError(f'{split}: a batch has no column "{name}"{known}')
            found[name] = [str(item.tolist() if hasattr(item, "tolist") else item) for item in batch[name]]
        return self.prepare(self.without(batch)), found

    def without(self, batch: Any) -> Any:
        dropped = {self.group, *self.slices} - {*self.inputs, "labels", "label"}
        if not (isinstance(batch, Mapping) and dropped.intersection(batch)):
            return batch
        return {key: item for key, item in batch.items() if key not in dropped}


@dataclass(frozen=True)
class Batches(Sequence[Any]):
    shelf: Shelf
    entries: list[Entry]

    @classmethod
    def read(cls, name: str, batches: Iterable[Any], columns: Columns | None = None) -> "Batches":
        if isinstance(batches, Tensor | Mapping | str) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            raise InputError(f"{name}: expected an iterable of batches, found {type(batches).__name__}; try [batch]")
        shelf, entries, columns = Shelf(), [], columns or Columns()
        for given in batches:
            if is_empty(given):
                continue
            batch, own = columns.taken_from(cloned(given), name)
            rows, checksum = rows_of(batch), checksum_of(batch)
            if wrong := [key for key, values in own.items() if len(values) != rows]:
                raise InputError(f'{name}: the column "{wrong[0]}" has {len(own[wrong[0]])} values for {rows} rows')
            checksum = hashlib.sha256(checksum + repr(own).encode()).digest() if own else checksum
            groups = digests_of([f"group {group}" for group in own[columns.group]]) if columns.group in own else None
            entries.append(Entry(shelf.add(batch), rows, digests_of(batch), checksum, own, groups))
        if not entries:
            raise InputError(f"{name}: there are no batches, or all are empty")
        return cls(shelf, entries)

    def __iter__(self) -> Iterator[Any]:
        return (self.shelf[entry.index] for entry in self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, place: int) -> Any:  # type: ignore[override]
        return self.shelf[self.entries[place].index]

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)

    def checksum(self) -> str:
        return hashlib.sha256(b"".join(entry.checksum for entry in self.entries)).hexdigest()

    def digests(self) -> set[bytes]:
        """Of its rows, and of their groups."""
        return {digest for entry in self.entries for digest in (*entry.digests, *(entry.groups or ()))}

    def sample(self, rows: int) -> tuple["Batches", "Batches"]:
        """Whole batches in a fixed random order until there are `rows` rows, and the other batches."""
        order = random.Random(0).sample(self.entries, len(self.entries))
        count = taken = 0
        while count < len(order) and taken < rows:
            taken += order[count].rows
            count += 1
        return Batches(self.shelf, order[:count]), Batches(self.shelf, order[count:])

    def halves(self, columns: Columns | None = None) -> tuple["Batches", "Batches"]:
        """A group stays whole."""
        grouped = sorted({group for entry in self.entries for group in entry.groups or ()})
        if len(self.entries) > 1 and not grouped:
            first, rest = self.sample(self.rows // 2)
            if not rest.entries:
                return Batches(self.shelf, first.entries[:-1]), Batches(self.shelf, first.entries[-1:])
            return first, rest
        if len(grouped) == 1:
            raise InputError("validation: its rows are all of one group, so it cannot be split; pass a holdout")
        if (
            any(not tensor.dim() or len(tensor) != self.entries[0].rows for tensor in tensors_in(next(iter(self))))
            or self.rows < 2
        ):
            raise InputError("validation: one batch like this cannot be split; pass a holdout, or more batches")
        sides = {group: place % 2 for place, group in enumerate(grouped)}

        def half(side: int) -> Iterator[Any]:
            for entry, batch in zip(self.entries, self, strict=True):
                own = (
                    [sides[group] for group in entry.groups] if entry.groups else [row % 2 for row in range(entry.rows)]
                )
                if index := [row for row in range(entry.rows) if own[row] == side]:
                    yield with_rows({**batch, **entry.columns} if entry.columns else batch, index, entry.rows)

        return Batches.read("validation", half(0), columns), Batches.read("holdout", half(1), columns)


@dataclass(frozen=True)
class Splits:
    calibration: Batches
    validation: Batches
    holdout: Batches
    first: Any  # the first validation batch as it was given

    @classmethod
    def read(
        cls,
        calibration: Iterable[Any],
        validation: Iterable[Any],
        holdout: Iterable[Any] | None,
        columns: Columns | None = None,
    ) -> "Splits":
        shared = Batches.read("validation", validation, columns) if validation is calibration else None
        seen = shared or Batches.read("calibration", calibration, columns)
        tuned = shared or Batches.read("validation", validation, columns)
        first = next(iter(tuned))
        if holdout is None:
            return cls(seen, *tuned.halves(columns), first)
        return cls(seen, tuned, tuned if holdout is validation else Batches.read("holdout", holdout, columns), first)

    def searched(self) -> set[bytes]:
        """The rows and groups that the search may have used."""
        return self.calibration.digests() | self.validation.digests()

    def checksums(self) -> dict[str, str]:
        """For a saved model. Neither tells anything of one row, since each takes all of its rows to work out."""
        searched = self.searched()
        return {"searched": checksum_of_rows(searched), "judged": checksum_of_rows(searched | self.holdout.digests())}
