"""The types of values, under the names that NumPy and torch give them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return "float" in self.name


FLOAT32 = DType("float32", 4)
BOOL = DType("bool", 1)
UINT8 = DType("uint8", 1)
INT32 = DType("int32", 4)
INT64 = DType("int64", 8)
