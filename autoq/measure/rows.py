"""A batch as rows: their fingerprints, and a batch of only some of them."""

import base64
import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from autoq.models.batches import REFERENCES, ROWS, is_column, is_records, map_tensors, rows_of, target_of, tensors_in
from autoq.models.checksums import raw_bytes

DIGEST_BYTES = 8


def _other_columns(value: Any) -> Iterator[Any]:
    """Those that are not tensors: lists of texts or images, and arrays."""
    if is_column(value):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _other_columns(item)


def _bytes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return raw_bytes(value)
    if isinstance(value, np.ndarray) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return repr(value).encode() if " at 0x" not in repr(value) or isinstance(value, str) else pickle.dumps(value)


def checksum_of(batch: Any) -> bytes:
    checksum = hashlib.sha256()
    for tensor in tensors_in(batch):
        checksum.update(f"{tensor.dtype}{tensor.shape}".encode())
        checksum.update(raw_bytes(tensor))
    for column in _other_columns(batch):
        for item in column:
            checksum.update(hashlib.sha256(_bytes(item)).digest())
    return checksum.digest()


def digests_of(batch: Any) -> list[bytes]:
    """One for each row's inputs, whatever it was padded to. One for the whole batch if it has no such rows."""
    if isinstance(batch, Mapping) and ROWS in batch:
        return digests_of(batch[ROWS])
    rows, mask = rows_of(batch), batch.get("attention_mask") if isinstance(batch, Mapping) else None
    labels = {id(own) for own in (*tensors_in(target_of(batch)), *_other_columns(target_of(batch)))}
    labels |= {id(batch[REFERENCES])} if isinstance(batch, Mapping) and REFERENCES in batch else set()
    inputs = [own for own in (*tensors_in(batch), *_other_columns(batch)) if id(own) not in labels]
    by_row = [own for own in inputs if getattr(own, "ndim", 1) and len(own) == rows]
    digests = [hashlib.blake2b(digest_size=DIGEST_BYTES) for _ in range(rows if by_row else 1)]
    for row, digest in enumerate(digests):
        for own in by_row:
            padded = isinstance(mask, Tensor) and isinstance(own, Tensor) and own.shape == mask.shape
            digest.update(_bytes(own[row][mask[row] != 0] if padded else own[row]))  # type: ignore[index]
        if not by_row:
            digest.update(checksum_of(inputs) if inputs else _bytes(batch))
    return [digest.digest() for digest in digests]


def with_rows(batch: Any, index: Sequence[int], rows: int | None = None) -> Any:
    """A batch of these rows. What does not have one item for each row stays as it is."""
    rows = rows_of(batch) if rows is None else rows
    if is_column(batch):
        picked = batch[list(index)] if isinstance(batch, np.ndarray) and len(batch) == rows else batch
        return (
            type(batch)(batch[i] for i in index) if isinstance(batch, list | tuple) and len(batch) == rows else picked
        )
    target = target_of(batch)

    def picked_from(item: Any) -> Any:
        if item is target and is_records(item) and len(item) == rows:
            return [item[row] for row in index]
        return with_rows(item, index, rows)

    if type(batch) is dict:
        return {key: picked_from(item) for key, item in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(map(picked_from, batch))
    return map_tensors(lambda tensor: tensor[list(index)] if tensor.dim() and len(tensor) == rows else tensor, batch)


def checksum_of_rows(digests: Iterable[bytes]) -> str:
    """Of a set of rows, in any order and batches. Only someone who has every one of them can work it out."""
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def packed(digests: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(digests))).decode()


def unpacked(text: str) -> set[bytes]:
    data = base64.b64decode(text)
    return {data[start : start + DIGEST_BYTES] for start in range(0, len(data), DIGEST_BYTES)}
