"""From a list of kernel calls to a Program: code for each kernel, one arena, one block of weights."""

import bisect

import numpy as np

from edgepack.compiler import codegen
from edgepack.compiler.program import Arg, Call, Port, Program
from edgepack.compiler.steps import Buffer, Constant, Network, Operand
from edgepack.compiler.unpacking import Recipe, block_of
from edgepack.hardware.core import Core, round_up
from edgepack.kernels.codegen.kernel import OVERREAD_BYTES
from edgepack.util import progress
from edgepack.util.digests import array_digest

_ALIGNMENT = 64


def plan_arena(network: Network) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size, in bytes.

    Each buffer takes the lowest gap that fits when its step comes, which keeps reusing the same few cache
    lines. Inputs and outputs are never freed, and neither are a sieve and its inputs.
    """
    last_use = {each: i for i, step in enumerate(network.steps) for each in step.operands}
    given, lasting = ([buffer for buffer, *_ in ports] for ports in (network.inputs, network.outputs))
    if network.sieve:
        given, lasting = [*given, network.sieve.buffer], [*lasting, *network.sieve.inputs]
    last_use |= dict.fromkeys(given + lasting, len(network.steps))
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

    for buffer in given:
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
    symbols = [codegen.symbol_of(core, step.kernel) for step in network.steps]
    kernels = {symbol: step.kernel for symbol, step in zip(symbols, network.steps, strict=True)}
    compiled = {symbol: found for symbol in kernels if (found := codegen.cached(symbol))}
    if missing := [symbol for symbol in kernels if symbol not in compiled]:
        title = f"Compiling {len(missing)} kernels for {core.name}"
        for symbol in missing if quiet else progress.track(missing, title):
            compiled[symbol] = codegen.compile_kernel(core, kernels[symbol], symbol)
    return [compiled[symbol] for symbol in symbols]


class _Weights:
    """This collects the constants that a program holds as they are, and those that it decodes."""

    def __init__(self) -> None:
        self.arrays: list[tuple[int, np.ndarray]] = []
        self.recipes: list[tuple[int, Recipe]] = []
        self.size = self.unpacked_size = 0
        self._known: dict[object, Arg] = {}

    def _hold(self, array: np.ndarray) -> Arg:
        self.arrays.append((self.size, array))
        self.size += round_up(array.nbytes, _ALIGNMENT)
        return Arg("weights", self.arrays[-1][0])

    def _decode(self, recipe: Recipe, size: int) -> Arg:
        self.recipes.append((self.unpacked_size, recipe))
        self.unpacked_size += round_up(size, _ALIGNMENT)
        return Arg("unpacked", self.recipes[-1][0])

    def place(self, tensors: list[str], constant: Constant) -> Arg:
        if constant not in self._known:
            array = constant.pack()
            # A layer that runs many times, as a recurrent one does, packs the same weights each time.
            if (content := (*tensors, array_digest(array)) if tensors else constant) not in self._known:
                recipe = constant.recipe(array)
                self._known[content] = self._decode(recipe, array.nbytes) if recipe else self._hold(array)
            self._known[constant] = self._known[content]
        return self._known[constant]

    def setup(self, threads: int) -> Call | None:
        """Return the call that decodes the packed weights, if any. All constants must be placed by now."""
        if not self.recipes:
            return None
        args = self._hold(block_of(self.recipes, threads)), Arg("unpacked", 0)
        return Call("ep_unpack", args, 1, (len(self.recipes),), False)


def assemble(network: Network, core: Core, quiet: bool = False) -> Program:
    compiled = compile_kernels(network, core, quiet)
    offsets, arena_bytes = plan_arena(network)
    weights = _Weights()

    def argument(tensors: list[str], operand: Operand) -> Arg:
        if isinstance(operand, Buffer):
            return Arg("arena", offsets[operand])
        return Arg("zeros", 0) if operand == "zeros" else weights.place(tensors, operand)

    calls = []
    for step, code in zip(network.steps, compiled, strict=True):
        tensors = [key for node in step.nodes for key in node.tensors.values()]
        args, launch = tuple(argument(tensors, each) for each in step.operands), code.launch
        traced = None if step.trace is None else step.operands[step.trace]
        trace = (offsets[traced], traced.size) if isinstance(traced, Buffer) else (0, 0)
        calls.append(Call(code.symbol, args, launch.rounds, launch.tasks, launch.shared_scratch, *trace))

    def scratch(shared: bool) -> int:
        sizes = [code.launch.scratch_bytes for code in compiled if code.launch.shared_scratch == shared]
        sizes += [recipe.scratch_bytes for _, recipe in weights.recipes if not shared]
        return max(sizes, default=0) + OVERREAD_BYTES

    setup = weights.setup(core.count)
    return Program(
        objects=tuple(dict.fromkeys(code.path for code in compiled)),
        calls=tuple(calls),
        inputs=tuple(Port(offsets[buffer], shape, dtype) for buffer, shape, dtype in network.inputs),
        outputs=tuple(Port(offsets[buffer], shape, dtype) for buffer, shape, dtype in network.outputs),
        weights=tuple(weights.arrays),
        weight_bytes=weights.size + OVERREAD_BYTES,
        setup=setup,
        unpacked_bytes=weights.unpacked_size + OVERREAD_BYTES if setup else 0,
        arena_bytes=arena_bytes,
        zeros_bytes=max((code.launch.zeros_bytes for code in compiled), default=0) + OVERREAD_BYTES,
        thread_scratch_bytes=scratch(shared=False),
        shared_scratch_bytes=scratch(shared=True),
        sieve_offset=offsets[network.sieve.buffer] if network.sieve else 0,
        sifted_calls=network.sieve.calls if network.sieve else 0,
    )
