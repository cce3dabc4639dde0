"""Weights as quantised DCT coefficients: the transform, and the stream that an .epk stores for them."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from math import pi, prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.graph import huffman
from edgepack.graph.graph import Graph, Shape
from edgepack.graph.overflow import finest_scales, overflow_groups
from edgepack.graph.stored import Stored
from edgepack.graph.vocabulary import require
from edgepack.nn.integer import HIGH

MAX_KERNEL_SIDE = 256
MAX_CENTRES = 256
MAX_QVALUE = 1 << 15
"""This only bounds the alphabet, since Huffman coding makes a rare large value cheap."""
SPARSE_SIDE = 5
"""The frequency-domain kernel takes filters up to this long on a side."""
_SCALES = struct.Struct("<ff")


def kernel_of(shape: Shape) -> tuple[int, int]:
    """Return a weight's kernel size. Any but a convolution's is 1x1, on which the DCT does nothing."""
    planar = len(shape) == 4 and max(shape[2:]) <= MAX_KERNEL_SIDE
    return (shape[2], shape[3]) if planar else (1, 1)


def dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix: `T[u, x] = s_u cos(pi (2x + 1) u / 2d)`."""
    index = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(pi * (2 * index + 1) * index[:, None] / (2 * size)) * (2 / size) ** 0.5
    matrix[0] /= 2**0.5
    return matrix


def dct(kernels: Tensor) -> Tensor:
    """Return `T F T^T` over the last two axes."""
    rows, columns = (dct_matrix(size).to(kernels) for size in kernels.shape[-2:])
    return torch.einsum("uy,...yx,vx->...uv", rows, kernels, columns)


def inverse_dct(coefficients: Tensor) -> Tensor:
    rows, columns = (dct_matrix(size).to(coefficients) for size in coefficients.shape[-2:])
    return torch.einsum("uy,...uv,vx->...yx", rows, coefficients, columns)


def resized(coefficients: Tensor, size: tuple[int, int]) -> Tensor:
    """Keep the lowest frequencies, or add higher ones of zero."""
    height, width = coefficients.shape[-2:]
    return F.pad(coefficients, (0, size[1] - width, 0, size[0] - height))


def _in_order(coefficients: Tensor, basis: Tensor, start: Tensor | None = None) -> Tensor:
    """Return `start + coefficients @ basis`, a term at a time, so that every machine gives the same bits."""
    total = torch.zeros_like(coefficients) if start is None else start
    for index, row in enumerate(basis):
        total += coefficients[..., index, None] * row
    return total


def gains_of(scale: Tensor) -> Tensor:
    """Return the factors that turn real weights into int8 values: `1 / scale`, or 0 where that is 0."""
    return (1 / scale).nan_to_num(0, 0, 0)


@dataclass(frozen=True)
class Centres:
    """A tensor's coefficients are residuals from these cluster centres."""

    table: Tensor
    """The whole network shares this one table, `[centres, height, width]`."""
    indices: Tensor
    """This gives each kernel's centre, as `[outputs, inputs]`."""
    scale: float

    def coefficients(self, kernel: tuple[int, int]) -> Tensor:
        return resized(self.table, kernel)[self.indices] * self.scale


@dataclass(frozen=True)
class Packed:
    qvalues: Tensor
    """These are integers, `[outputs, inputs, kh, kw]`. A coefficient is its centre's plus `qvalue * step`."""
    step: float
    centres: Centres | None = None

    def weight(self, shape: Shape) -> Tensor:
        coefficients = self.qvalues.float() * self.step
        if self.centres:
            coefficients += self.centres.coefficients(kernel_of(shape))
        return inverse_dct(coefficients).reshape(shape).contiguous()

    @property
    def kernel(self) -> tuple[int, int]:
        return self.qvalues.shape[2], self.qvalues.shape[3]

    @property
    def basis(self) -> Tensor:
        """Return the kernel that each coefficient stands for, as `[coefficients, taps]`."""
        basis = torch.kron(*map(dct_matrix, self.kernel))
        return torch.where(basis.abs() < 1e-12, 0, basis).float()

    @property
    def centre_kernels(self) -> Tensor | None:
        """Return the kernel that each centre stands for, as `[centres, taps]`."""
        if not self.centres:
            return None
        return _in_order(resized(self.centres.table, self.kernel).flatten(1) * self.centres.scale, self.basis)

    def quantised(self, shape: Shape) -> Stored:
        """Round to int8 at the finest scales that keep the overflow limit, as `runtime/unpack.c` does."""
        kernels = self.centre_kernels
        start = kernels[self.centres.indices] if self.centres and kernels is not None else None
        real = _in_order(self.qvalues.flatten(2).float() * self.step, self.basis, start).flatten(1)
        scale = (real.abs().amax(1) / HIGH).maximum(finest_scales(real, overflow_groups(shape)))
        return Stored((real * gains_of(scale)[:, None]).round().to(torch.int8).view(shape), scale)

    @classmethod
    def read(cls, streams: Sequence[Tensor], shape: Shape) -> "Packed":
        """Decode the streams of a tensor of this shape, or raise `Unsupported`."""
        kinds = [(stream.dtype, stream.ndim) for stream in streams]
        expected = [(torch.uint8, 1), (torch.float32, 3)]
        require(
            kinds in (expected[:1], expected) and len(shape) > 1, "its streams are not those of DCT packing"
        )
        stream, kernel = BytesIO(streams[0].numpy().tobytes()), kernel_of(shape)
        step, scale = _SCALES.unpack(huffman.take(stream, _SCALES.size))
        height, width = shape[0], prod(shape[1:])

        counts = huffman.decode(stream, height)
        require(bool(counts.max() <= width), "a row has more coefficients than fit")
        gaps, folded = (huffman.decode(stream, int(counts.sum())) for _ in range(2))
        passed = np.concatenate([[0], np.cumsum(gaps + 1)])
        columns = passed[1:] - 1 - np.repeat(passed[np.cumsum(counts) - counts], counts)
        require(bool((columns < width).all()), "a coefficient lies outside its row")
        matrix = np.zeros((height, width), np.int32)
        matrix[np.repeat(np.arange(height), counts), columns] = (folded // 2 + 1) * (1 - 2 * (folded % 2))
        qvalues = torch.from_numpy(matrix).view(height, -1, *kernel)

        centres = None
        if len(streams) > 1:
            table = streams[1]
            indices = torch.from_numpy(huffman.decode(stream, prod(qvalues.shape[:2]))).view(
                qvalues.shape[:2]
            )
            require(int(indices.max()) < len(table) <= MAX_CENTRES, "a kernel's centre is missing")
            require(table.numel() > 0, "its centres are empty")
            centres = Centres(table, indices, scale)
        require(not stream.read(1), "its coded data goes on after its end")
        return cls(qvalues, step, centres)

    def streams(self) -> list[Tensor]:
        """Encode the `qvalues` as CSR by output: non-zeros a row, the zeros before each, their values."""
        matrix = self.qvalues.flatten(1).numpy()
        rows, columns = np.nonzero(matrix)
        values = matrix[rows, columns]
        first_of_row = np.diff(rows, prepend=-1) > 0
        gaps = np.where(first_of_row, columns, np.diff(columns, prepend=0) - 1)
        folded = 2 * (np.abs(values) - 1) + (values < 0)  # 1, -1, 2, -2, ... become 0, 1, 2, 3, ...
        blocks = [np.bincount(rows, minlength=len(matrix)), gaps, folded]
        blocks += [self.centres.indices.flatten().numpy()] if self.centres else []
        head = _SCALES.pack(self.step, self.centres.scale if self.centres else 0)
        content = torch.frombuffer(bytearray(head + b"".join(map(huffman.encode, blocks))), dtype=torch.uint8)
        return [content, self.centres.table] if self.centres else [content]


def content_of(array: np.ndarray) -> str:
    """Return a digest of the array's values, whatever its shape."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def packed_form(graph: Graph, weight: np.ndarray) -> Packed | None:
    """Return the packed form of these very weights, or None if the graph has none."""
    found = graph.packed.get(content_of(weight)) if graph.packed else None
    return (
        found()
        if found and (len(found().qvalues), found().kernel) == (len(weight), kernel_of(weight.shape))
        else None
    )


def decode(streams: list[Tensor], shape: Shape) -> Tensor:
    weight = Packed.read(streams, shape).weight(shape)
    require(bool(weight.isfinite().all()), "it decodes to NaN or infinity")
    return weight


def decode_qvalues(streams: list[Tensor], shape: Shape) -> Tensor:
    stored = Packed.read(streams, shape).quantised(shape)
    require(bool(stored.real.isfinite().all()), "it decodes to NaN or infinity")
    return stored.qvalues
