"""The schedule rule for any fused group of operators that has no kernel of its own.

1. Inline each pointwise block into its consumers, unless they are larger and would repeat its work.
2. In each block that is left, vectorise the last axis, with any reduction just outside it. On an image that
   axis is exactly one vector of channels.
3. Share out the leading axes among threads.

Each such block becomes one stage of the kernel, and its result lives in the shared scratch.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, tirx

from edgepack.hardware.core import Core, round_up
from edgepack.hardware.cost import Work
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.ops.computes import vector_width
from edgepack.util.dtype import FLOAT32, INT8

_TASKS = 32
_MIN_PARALLEL_STEPS = 16_384


def _extents(block: Any, kind: int | None = None) -> list[int]:
    return [int(axis.dom.extent) for axis in block.iter_vars if kind is None or axis.iter_type == kind]


def _operator(call: Any) -> str:
    return str(call.op.name).rpartition(".")[2]


def _uses(block: Any, operator: str) -> bool:
    found = []
    tvm_ffi.structural_walk(block.body, (ir.Call, lambda call: found.append(_operator(call))))
    return operator in found


def _inlines(block: Any, consumers: list[Any]) -> bool:
    if not consumers or _extents(block, tirx.IterVar.CommReduce):
        return False
    # An activation is too dear to compute twice. And it is computed ahead of its statement, where a bounds
    # check would no longer guard its loads.
    if _uses(block, "pow") and (len(consumers) > 1 or _uses(consumers[0], "if_then_else")):
        return False
    return all(math.prod(_extents(each)) <= math.prod(_extents(block)) for each in consumers)


def _schedule(function: Any, lanes: int) -> Any:
    schedule = s_tir.Schedule(function)
    kept = []
    for block in reversed(schedule.get_child_blocks(schedule.get_sblock("root"))):
        if _inlines(schedule.get(block), [schedule.get(each) for each in schedule.get_consumers(block)]):
            schedule.compute_inline(block)
        else:
            kept.append(block)
    for block in kept:
        _schedule_block(schedule, block, lanes)
    return schedule.mod


def _schedule_block(schedule: Any, block: Any, lanes: int) -> None:
    # A block from a compute definition has one loop an axis, those that it reduces last.
    extents = _extents(schedule.get(block), tirx.IterVar.DataPar)
    steps = math.prod(_extents(schedule.get(block)))
    loops = schedule.get_loops(block)
    spatial, reductions = list(loops[: len(extents)]), loops[len(extents) :]
    width = vector_width(extents[-1], lanes)
    spatial[-1], vector = schedule.split(spatial[-1], [None, width])
    extents[-1] //= width
    if reductions:
        schedule.reorder(*reductions, vector)
    schedule.vectorize(vector)
    if steps >= _MIN_PARALLEL_STEPS and math.prod(extents) > 1:
        count = next((i for i in range(1, len(extents)) if math.prod(extents[:i]) >= _TASKS), len(extents))
        schedule.parallel(schedule.fuse(*spatial[:count]))
    if reductions:
        schedule.decompose_reduction(block, reductions[0])


class Activations:
    """This stands in for activations in compute definitions, so that TVM need not read their formulas.

    The stand-in is `pow(x, -number)`, which TVM vectorises; of a positive exponent it would warn. A real
    power is itself an activation.
    """

    def __init__(self) -> None:
        self._table: list[Activation] = []

    def __repr__(self) -> str:
        return repr(self._table)

    def apply(self, activation: Activation, x: Expr) -> Expr:
        if activation not in self._table:
            self._table.append(activation)
        return tirx.call_intrin(
            "float32", "tirx.pow", x, tirx.const(-self._table.index(activation), "float32")
        )

    def instructions(self, op: str) -> int:
        """Return the instructions for one vector if `op` is an activation or holds one, or else 0."""
        op = "exp" if op.endswith("softmax") else op
        return next((each.instructions for each in self._table if each.op == op), 0)

    def expand(self, b: Builder, statement: Any) -> Any:
        """Put each formula in front of the store that uses it."""

        def formula(call: Any) -> Expr:
            if _operator(call) != "pow":
                return call
            x, number = call.args
            return self._table[-int((number.value if isinstance(number, tirx.Broadcast) else number).value)](
                b, x
            )

        def store(original: Any) -> Any:
            with b.aside() as statements:
                b.emit(tvm_ffi.structural_map(original, (ir.Call, formula)))
            return tirx.stmt_seq(*statements)

        return tvm_ffi.structural_map(statement, (tirx.BufferStore, store))


class Generic(Kernel):
    def __init__(self, core: Core, function: Any, operators: list[str], activations: Activations) -> None:
        self.core, self.function, self.operators, self.activations = core, function, operators, activations

    def __repr__(self) -> str:
        return f"Generic({self.function.script()}, {self.activations})"

    @property
    def name(self) -> str:
        return "_".join(["generic", *dict.fromkeys(self.operators)])

    @property
    def _lanes(self) -> int:
        return self.core.block(INT8 if str(self.function.params[-1].dtype) == INT8.word else FLOAT32)

    @cached_property
    def _statements(self) -> tuple[list[Any], list[Any]]:
        """Return the parameters of the lowered function, and the top level of its body."""
        passes = [
            s_tir.transform.ConvertBlocksToOpaque(),
            s_tir.transform.LowerOpaqueBlock(),
            tirx.transform.FlattenBuffer(),
            tirx.transform.ForceNarrowIndexToInt32(),
            tirx.transform.VectorizeLoop(),
        ]
        module = _schedule(self.function, self._lanes)
        for each in passes:
            module = each(module)
        lowered = module["main"]
        return list(lowered.params), list(tirx.stmt_list(lowered.body))

    @staticmethod
    def _tasks(statement: Any) -> int | None:
        is_parallel = isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL
        return int(statement.extent) if is_parallel else None

    @staticmethod
    def _bytes(buffer: Any) -> int:
        return round_up(math.prod(map(int, buffer.shape)) * np.dtype(str(buffer.dtype)).itemsize, 64)

    @cached_property
    def launch(self) -> Launch:
        body = self._statements[1]
        stages = [each for each in body if not isinstance(each, tirx.DeclBuffer | tirx.AllocBuffer)]
        scratch = sum(self._bytes(each.buffer) for each in body if isinstance(each, tirx.AllocBuffer))
        return Launch(tuple(self._tasks(stage) or 1 for stage in stages), 1, True, scratch)

    @cached_property
    def work(self) -> Work:
        schedule = s_tir.Schedule(self.function)
        blocks = [schedule.get(block) for block in schedule.get_child_blocks(schedule.get_sblock("root"))]
        steps = [math.prod(_extents(block)) for block in blocks]
        activations = sum(self.activations.instructions(op) for op in self.operators)
        instructions = (2 * sum(steps) + (4 + activations) * max(steps)) / self._lanes
        *read, written = map(self._bytes, self.function.params)
        units = self.core.costs.profile.cores if max(steps) >= _MIN_PARALLEL_STEPS else 1
        return Work.streaming("pointwise", instructions, units, sum(read), written)

    def emit(self, b: Builder) -> None:
        params, body = self._statements
        for position, buffer in enumerate(params):
            b.declare(buffer, b.argument_address(position))
        stage = scratch = 0
        for statement in body:
            if isinstance(statement, tirx.DeclBuffer):
                b.emit(statement)
            elif isinstance(statement, tirx.AllocBuffer):
                b.declare(statement.buffer, (b.scratch() + scratch // 4).address)
                scratch += self._bytes(statement.buffer)
            else:
                if self._tasks(statement):
                    span = (each.astype("int32") for each in (b.begin, b.end - b.begin))
                    statement = tirx.For(statement.loop_var, *span, tirx.ForKind.SERIAL, statement.body)
                with b.when(b.stage == stage):
                    b.emit(self.activations.expand(b, statement))
                stage += 1
