"""Define the types of a value's elements. Precision is a property of values, never a family of operators."""

from dataclasses import dataclass

from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class DType:
    name: str
    """Files, tuning keys and reports spell the type this way."""
    bits: int
    array: str
    """NumPy and PyTorch give this name to the type of an array with one such element an entry."""
    word: str
    """NumPy and TVM give this name to what a kernel loads, which is one element or several packed."""
    word_bytes: int

    def nbytes(self, count: int) -> int:
        """Return the bytes that this many elements take when packed."""
        return -(-count * self.bits // 8)

    @classmethod
    def of(cls, array_type: object) -> "DType":
        name = str(array_type).removeprefix("torch.")
        for dtype in DTYPES.values():
            if dtype.array == name:
                return dtype
        known = ", ".join(dtype.array for dtype in DTYPES.values())
        raise EdgepackError(f"edgepack does not compute in {name}; convert the values to one of {known}")


FLOAT32 = DType("float32", 32, "float32", "float32", 4)
FLOAT16 = DType("float16", 16, "float16", "float16", 2)
INT8 = DType("int8", 8, "int8", "int8", 1)
INT16 = DType("int16", 16, "int16", "int16", 2)
INT32 = DType("int32", 32, "int32", "int32", 4)
BIT = DType("bit", 1, "bool", "uint16", 2)
"""A bit is a sign, and 1 stands for +1."""

DTYPES = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, INT8, INT16, INT32, BIT)}
