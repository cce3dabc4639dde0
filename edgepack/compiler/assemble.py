"""From a list of kernel calls to a Program: code for each kernel, one arena, one block of weights."""

import bisect

import numpy as np

from edgepack.compiler import codegen
from edgepack.compiler.program import Arg, Call, Port, Program
from edgepack.compiler.steps import Buffer, Constant, Network, Operand
from edgepack.hardware.core import Core, round_up
from edgepack.kernels.base import OVERREAD_BYTES
from edgepack.util import progress
from edgepack.util.digests import array_digest

_ALIGNMENT = 64


def plan_arena(network: Network) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, and the arena's size.

    Each buffer takes the lowest gap that fits when its step comes, which keeps reusing the same few cache
    lines. Inputs and outputs are never freed.
    """
    last_use = {each: i for i, step in enumerate(network.steps) for each in step.operands}
    last_use |= {buffer: len(network.steps) for buffer, *_ in network.inputs + network.outputs}
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []

    def span(buffer: Buffer) -> tuple[int, int]:
        return offsets[buffer], offsets[buffer] + round_up(max(buffer.size, 1), _ALIGNMENT)

    def place(buffer: Buffer) -> None:
        offsets[buffer] = 0
        for start, stop in taken:
            if span(buffer)[1] <= start:
                break
            offsets[buffer] = stop
        bisect.insort(taken, span(buffer))

    for buffer, *_ in network.inputs:
        place(buffer)
    for i, step in enumerate(network.steps):
        for buffer in (
            buffers := [each for each in dict.fromkeys(step.operands) if isinstance(each, Buffer)]
        ):
            if buffer not in offsets:
                place(buffer)
        for buffer in buffers:
            if last_use[buffer] == i:
                taken.remove(span(buffer))
    return offsets, max(span(buffer)[1] for buffer in offsets) + OVERREAD_BYTES


def compile_kernels(network: Network, core: Core, quiet: bool) -> list[codegen.Compiled]:
    """For each step."""
    symbols = [codegen.symbol_of(core, step.kernel) for step in network.steps]
    kernels = {symbol: step.kernel for symbol, step in zip(symbols, network.steps, strict=True)}
    compiled = {symbol: found for symbol in kernels if (found := codegen.cached(symbol))}
    if missing := [symbol for symbol in kernels if symbol not in compiled]:
        title = f"Compiling {len(missing)} kernels for {core.name}"
        for symbol in missing if quiet else progress.track(missing, title):
            compiled[symbol] = codegen.compile_kernel(core, kernels[symbol], symbol)
    return [compiled[symbol] for symbol in symbols]


def assemble(network: Network, core: Core, quiet: bool = False) -> Program:
    compiled = compile_kernels(network, core, quiet)
    offsets, arena_bytes = plan_arena(network)
    weights: dict[Constant, int] = {}
    stored: dict[object, tuple[int, np.ndarray]] = {}
    weight_bytes = 0

    def argument(tensors: list[str], operand: Operand) -> Arg:
        nonlocal weight_bytes
        if isinstance(operand, Buffer):
            return Arg("arena", offsets[operand])
        if operand == "zeros":
            return Arg("zeros", 0)
        if operand not in weights:
            packed = operand.pack()
            # A layer that runs many times, as a recurrent one does, packs the same weights each time.
            if (content := (*tensors, array_digest(packed)) if tensors else operand) not in stored:
                stored[content] = weight_bytes, packed
                weight_bytes += round_up(packed.nbytes, _ALIGNMENT)
            weights[operand] = stored[content][0]
        return Arg("weights", weights[operand])

    calls = []
    for step, code in zip(network.steps, compiled, strict=True):
        tensors = [key for node in step.nodes for key in node.tensors.values()]
        args, launch = tuple(argument(tensors, each) for each in step.operands), code.launch
        traced = None if step.trace is None else step.operands[step.trace]
        trace = (offsets[traced], traced.size) if isinstance(traced, Buffer) else (0, 0)
        calls.append(Call(code.symbol, args, launch.rounds, launch.tasks, launch.shared_scratch, *trace))

    def scratch(shared: bool) -> int:
        sizes = [code.launch.scratch_bytes for code in compiled if code.launch.shared_scratch == shared]
        return max(sizes, default=0) + OVERREAD_BYTES

    return Program(
        objects=tuple(dict.fromkeys(code.path for code in compiled)),
        calls=tuple(calls),
        inputs=tuple(Port(offsets[buffer], shape, dtype) for buffer, shape, dtype in network.inputs),
        outputs=tuple(Port(offsets[buffer], shape, dtype) for buffer, shape, dtype in network.outputs),
        weights=tuple(stored.values()),
        weight_bytes=weight_bytes + OVERREAD_BYTES,
        arena_bytes=arena_bytes,
        zeros_bytes=max((code.launch.zeros_bytes for code in compiled), default=0) + OVERREAD_BYTES,
        thread_scratch_bytes=scratch(shared=False),
        shared_scratch_bytes=scratch(shared=True),
    )
