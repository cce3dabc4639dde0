"""Canonical Huffman coding of unsigned integers, as blocks that carry their own code table."""

import struct
from io import BytesIO
from itertools import islice

import numpy as np
from bitarray import bitarray
from bitarray.util import canonical_decode, canonical_huffman

from edgepack.graph.vocabulary import Unsupported, require

_HEADER = struct.Struct("<IBB")  # bytes of code words, the longest word's bits, bytes of a table entry
_CHUNK = 1 << 20


def encode(values: np.ndarray) -> bytes:
    """Return a block: the header, the count of words of each length, their symbols, and the coded values."""
    if not len(values):
        return b""
    counts = np.bincount(values)
    symbols = np.flatnonzero(counts)
    # Under this floor on the counts, no word is longer than the 31 bits that the decoder takes.
    floored = np.maximum(counts[symbols], len(values) >> 20)
    code, lengths, ordered = canonical_huffman(dict(zip(symbols.tolist(), floored.tolist(), strict=True)))
    bits = bitarray(endian="big")
    for start in range(0, len(values), _CHUNK):
        bits.encode(code, values[start : start + _CHUNK].tolist())
    table = np.array([*lengths[1:], *ordered])
    table = table.astype(np.min_scalar_type(table.max()).newbyteorder("<"))
    return _HEADER.pack(bits.nbytes, len(lengths) - 1, table.itemsize) + table.tobytes() + bits.tobytes()


def decode(stream: BytesIO, count: int) -> np.ndarray:
    """Read the `count` values of the block at the stream's position."""
    if not count:
        return np.zeros(0, np.int64)
    size, longest, width = _HEADER.unpack(take(stream, _HEADER.size))
    require(width in (1, 2, 4) and count <= 8 * size, "a Huffman block has an impossible header")
    lengths = np.frombuffer(take(stream, longest * width), f"<u{width}").tolist()
    symbols = np.frombuffer(take(stream, sum(lengths) * width), f"<u{width}").tolist()
    bits = bitarray(buffer=take(stream, size), endian="big")
    try:
        return np.fromiter(islice(canonical_decode(bits, [0, *lengths], symbols), count), np.int64, count)
    except (ValueError, OverflowError) as error:
        raise Unsupported("a Huffman block does not decode") from error


def take(stream: BytesIO, size: int) -> bytes:
    content = stream.read(size)
    require(len(content) == size, "its coded data ends early")
    return content
