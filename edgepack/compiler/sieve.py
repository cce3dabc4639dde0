"""Lets a detector's program skip all that cannot become a box.

The calls that decode the scores come first. They mark in the sieve, which is `ep_sieve` of `runtime/model.h`,
the cells that may reach the least score. The layers that lead only to the rest of the head follow, and skip
each strip on which no such cell depends. With a least score of 0 the same calls give the whole outputs, so a
kept cell has the same bits either way. Their inputs stay in the arena, for the runtime to make them again.
"""

from collections import defaultdict
from dataclasses import replace
from math import prod

import numpy as np

from edgepack.compiler.decoding import decoder_of
from edgepack.compiler.steps import Buffer, Constant, Network, Operand, Sieve, Step
from edgepack.formats.head import Field, Head
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.ops.decoding import KEPT_AT, Decode, Formula, Gate, spans
from edgepack.kernels.sifted import Sifted
from edgepack.kernels.stages import ConvStage
from edgepack.kernels.strips import StripKernel
from edgepack.util.dtype import FLOAT32, INT8

_NO_CELL = 1 << 30
Reach = np.ndarray
"""A reach is `[pixels, 2]`: the first cell that depends on each pixel, and minus the end of those cells.
So the reach of several pixels is their minimum."""


def _cells(network: Network, head: Head, fields: list[tuple[Field, range]]) -> dict[Operand, np.ndarray]:
    """Return for each output the cell of each element that is one of these parts of a field, or else -1."""
    found: dict[Operand, np.ndarray] = {
        buffer: np.full(buffer.size // FLOAT32.word_bytes, -1, np.int32) for buffer, *_ in network.outputs
    }
    cells = np.arange(head.cells)[:, None]
    for field, parts in fields:
        places = field.start + cells * field.cell_stride + np.array(parts) * field.part_stride
        found[network.outputs[field.output][0]][places] = cells
    return found


def _written(decoder: Decode, cells: np.ndarray) -> tuple[list[Formula], np.ndarray]:
    """Return the decoder's formulas that give elements of cells, and those cells as `[formulas, pixels]`."""
    pixels = np.arange(decoder.window.size[0])
    every = [
        (part.formula.shifted(i), cells[part.start + i * part.step + pixels * part.stride])
        for part in decoder.parts
        for i in range(part.length)
    ]
    own = [each for each in every if each[1].max() >= 0]
    return [formula for formula, _ in own], np.array([row for _, row in own], int).reshape(-1, len(pixels))


def _gate(head: Head, formulas: list[Formula], cells: np.ndarray) -> Gate | None:
    """Return the gate for these scores, if each is a channel or its sigmoid and the cells lie evenly."""
    sigmoid = formulas[0].value == Activation("sigmoid") and head.activation == "as_given"
    channels = [
        each.operands[0] if sigmoid and each.value == formulas[0].value else None for each in formulas
    ]
    channels = channels if sigmoid else [*formulas]
    runs, pixels = spans(cells[:, 0].tolist()), np.arange(cells.shape[1])
    anchors = runs[0][1]
    is_even = (cells == cells[:, :1] + anchors * pixels).all() and all(run[1] == anchors for run in runs)
    if not (is_even and cells.min() >= 0 and all(each and each.op == "channel" for each in channels)):
        return None
    numbers = spans(each.value for each in channels if each)
    return Gate(numbers, sigmoid or head.activation == "sigmoid", tuple(first for first, _ in runs), anchors)


def _gates(network: Network, head: Head) -> dict[int, Gate]:
    """Return the gate of each step that decodes scores, by its index; or none unless each cell has one."""
    if not head.scores or head.activation not in ("as_given", "sigmoid"):
        return {}
    # The answer has no cell whose presence is below the least score.
    field = (
        (head.presence, range(1)) if head.presence else (head.scores, range(head.first_class, head.classes))
    )
    output, cells = network.outputs[field[0].output][0], _cells(network, head, [field])
    gates, covered = {}, 0
    for index, step in enumerate(network.steps):
        if output not in step.operands:
            continue
        if not (decoder := decoder_of(step)) or step.operands[-1] is not output:
            return {}
        formulas, own = _written(decoder, cells[output])
        if formulas:
            if not (gate := _gate(head, formulas, own)):
                return {}
            gates[index], covered = gate, covered + len(np.unique(own))
    return gates if covered == head.cells else {}


def _reach_of_input(kernel: StripKernel, reach: Reach) -> Reach | None:
    """Return the reach of the kernel's first input, given that of its output; or None if that is unknown."""
    first = kernel.stages[0]
    if not isinstance(first, ConvStage | Decode):
        return None
    window = first.window
    if all(each.window.is_pointwise(0) and each.window.is_pointwise(1) for each in kernel.stages):
        return reach
    # In floats, each output of one of Winograd's tiles is rounded with all the tile's inputs.
    is_exact = isinstance(first, Decode) or first.in_dtype == INT8
    blocks = [] if is_exact else first.blocks(first.core, first.conv)  # type: ignore[union-attr]
    margin, rows = (
        max((height - 1 for height, _ in blocks), default=0),
        np.full((window.size[0], 2), _NO_CELL),
    )
    for row, own in enumerate(reach.reshape(kernel.height, -1, 2).min(1)):
        top = window.tap(0, row - margin, 0)
        read = rows[max(top, 0) : max(top + window.extent(0, 1 + 2 * margin), 0)]
        np.minimum(read, own, out=read)
    return rows.repeat(window.size[1], 0)


def _reaches(network: Network, head: Head, gates: dict[int, Gate]) -> dict[int, Reach]:
    """Return the reach of the output of each step that only the kept cells need, by its index."""
    fields = [(head.scores, head.classes), (head.boxes, 4), (head.presence, 1), (head.index, 1)]
    fields.append((head.keypoints, prod(head.keypoint_shape)))
    cells = _cells(network, head, [(field, range(count)) for field, count in fields if field])
    found: dict[int, Reach] = {}
    readers: dict[Operand, list[tuple[int, Reach | None]]] = defaultdict(list)
    for index, step in reversed(list(enumerate(network.steps))):
        kernel, (source, *others, target), before = step.kernel, step.operands, None
        if type(kernel) is StripKernel and kernel.batch == kernel.stages[-1].planes == 1:
            last, later = kernel.stages[-1], readers[target]
            if isinstance(last, Decode):
                if target in cells and not later and index not in gates:
                    own = _written(last, cells[target])[1]
                    ends = np.where(own < 0, _NO_CELL, [own, -1 - own])
                    found[index] = ends.min(1, initial=_NO_CELL).T
            elif later and target not in cells and step.trace is None:
                wanted = last.out_pitch, prod(last.window.out)
                reaches = [x for pitch, x in later if x is not None and (pitch, len(x)) == wanted]
                if len(reaches) == len(later):
                    found[index] = np.minimum.reduce(reaches)
            before = _reach_of_input(kernel, found[index]) if index in found else None
            readers[source].append((kernel.stages[0].in_pitch, before))
        else:
            others.append(source)
        for each in others:
            readers[each].append((0, None))
    return found


def _gating(step: Step, gate: Gate, sieve: Buffer) -> Step:
    kernel, operands = step.kernel, list(step.operands)
    last = decoder_of(step)
    assert isinstance(kernel, StripKernel) and last
    operands[2 + 2 * len(kernel.stages)] = sieve
    stages = *kernel.stages[:-1], replace(last, gate=gate)
    return replace(step, kernel=replace(kernel, stages=stages), operands=operands)


def _sifted(step: Step, reach: Reach, sieve: Buffer) -> Step:
    kernel = step.kernel
    assert isinstance(kernel, StripKernel)
    starts = np.arange(0, kernel.height, kernel.rows) * (len(reach) // kernel.height)
    bounds = np.minimum.reduceat(reach, starts) * (1, -1)
    cells = np.ascontiguousarray(np.where(bounds[:, :1] < _NO_CELL, bounds, 0), np.int32)
    sifted = Sifted(kernel.stages, 1, kernel.rows, together=kernel.together, sieve_at=len(step.operands))
    return replace(step, kernel=sifted, operands=[*step.operands, sieve, Constant(cells.copy)])


def with_sieve(network: Network, head: Head | None) -> Network:
    """Return the network with a sieve if its head allows one, or else as it is."""
    if not (head and head.task == "detect" and (gates := _gates(network, head))):
        return network
    steps, sieve, reaches = network.steps, Buffer(KEPT_AT + head.cells + 3), _reaches(network, head, gates)
    body = [step for index, step in enumerate(steps) if index not in gates and index not in reaches]
    tail = [_gating(steps[index], gate, sieve) for index, gate in gates.items()]
    tail += [_sifted(steps[index], reaches[index], sieve) for index in sorted(reaches)]
    made = {each for step in body for each in step.operands if isinstance(each, Buffer)}
    inputs = frozenset(made.intersection(each for step in tail for each in step.operands))
    return replace(network, steps=body + tail, sieve=Sieve(sieve, len(tail), inputs))
