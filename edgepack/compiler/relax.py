"""The network in Relax, which fuses the generic operators that lie between our own kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np
from tvm import relax

from edgepack.compiler.steps import Buffer, Constant, Operand, Step
from edgepack.graph.graph import Node, Shape
from edgepack.hardware.core import Core
from edgepack.kernels.ops import computes
from edgepack.kernels.ops.generic import Activations, Generic
from edgepack.util.dtype import FLOAT32, DType

Var = Any
Operands = Sequence[Var | Constant | Literal["zeros"]]

_VIEW, _PLACE = "view", "place"


def shape_of(var: Var) -> Shape:
    return tuple(int(size) for size in var.ty.shape)


def _buffer(var: Var) -> Buffer:
    return Buffer(math.prod(shape_of(var)) * np.dtype(str(var.ty.dtype)).itemsize)


class RelaxFunction:
    """Our kernels enter this function as opaque calls, and all other operators as compute definitions."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.activations = Activations()
        self._params: dict[Var, Operand] = {}
        self._steps: list[tuple[Step, Operands]] = []
        self._constants: set[Var] = set()
        self._nodes: list[Node] = []
        self._builder = relax.BlockBuilder()

    def build(
        self, body: Callable[[], tuple[list[Var], list[Var]]]
    ) -> tuple[list[Step], list[Buffer], list[Buffer]]:
        """Return the steps, inputs and outputs. `body` adds the operators, and returns the last two."""
        with self._builder.function("main"):
            with self._builder.dataflow():
                inputs, outputs = body()
                result = self._builder.emit_output(relax.Tuple(outputs))
            self._builder.emit_func_output(result, list(self._params))
        grouped = relax.transform.FuseOps()(relax.transform.AnnotateTIROpPattern()(self._builder.get()))
        steps, results = self._read(grouped, relax.transform.FuseTIR()(grouped))
        return steps, [cast(Buffer, self._params[var]) for var in inputs], cast(list[Buffer], results)

    def input(self, shape: Shape, dtype: DType) -> Var:
        var = relax.Var("v", relax.TensorType(shape, dtype.word))
        self._params[var] = _buffer(var)
        return var

    def constant(self, array: np.ndarray, dtype: DType = FLOAT32) -> Var:
        var = relax.Var("v", relax.TensorType(array.shape, dtype.word))
        self._params[var] = Constant(lambda: np.ascontiguousarray(array, dtype.word))
        self._constants.add(var)
        return var

    def view(self, var: Var, shape: Shape) -> Var:
        """View the start of the same memory in another shape, at no cost."""
        if shape_of(var) == shape:
            return var
        view = self._opaque(_VIEW, [var], shape, str(var.ty.dtype))
        if self.is_constant(var):
            self._constants.add(view)
        return view

    @property
    def is_empty(self) -> bool:
        return not (self._steps or self._nodes)

    def is_constant(self, var: Var) -> bool:
        return var in self._constants

    def copy(self, node: Node, var: Var) -> Var:
        return self.compute(node, lambda x: computes.strided_slice(x, shape_of(var), 0, 0, 1), var)

    def call(self, step: Step, operands: Operands, shape: Shape, dtype: DType = FLOAT32) -> Var:
        """Add a call of one of our kernels, whose output's `shape` counts the words of `dtype`."""
        self._steps.append((step, operands))
        variables = [operand for operand in operands if isinstance(operand, relax.Var)]
        return self._opaque(f"step{len(self._steps) - 1}", variables, shape, dtype.word)

    def call_for_several(
        self, step: Step, operands: Operands, shape: Shape, dtype: DType, count: int
    ) -> list[Var]:
        """Add a call that writes `count` outputs of one shape. To Relax, all but the last are operands."""
        places = [self._opaque(_PLACE, [], shape, dtype.word) for _ in range(count - 1)]
        last = self.call(step, [*operands, *places], shape, dtype)
        return [*(self._opaque(_VIEW, [place, last], shape, dtype.word) for place in places), last]

    def compute(self, node: Node, definition: Callable[..., Any], *operands: Var) -> Var:
        """Add a generic operator, whose `definition` maps `te` tensors to one."""
        self._nodes.append(node)
        attrs = {"node": len(self._nodes) - 1}
        call = self._builder.call_te(
            definition, *operands, primfunc_name_hint=f"f{len(self._nodes)}", primfunc_attrs=attrs
        )
        return self._builder.emit(call, "v")

    def _opaque(self, name: str, operands: list[Var], shape: Shape, word: str) -> Var:
        return self._builder.emit(
            relax.call_dps_packed(name, tuple(operands), relax.TensorType(shape, word)), "v"
        )

    def _group(self, grouped: Any, name: str) -> list[Node]:
        """Return the nodes behind a function, from the module before fusing, which loses their tags."""
        function = grouped[name]
        if not isinstance(function, relax.Function):
            return [self._nodes[int(function.attrs["node"])]]
        calls = [each.value for block in function.body.blocks for each in block.bindings]
        return [node for call in calls for node in self._group(grouped, call.args[0].name_hint)]

    def _read(self, grouped: Any, fused: Any) -> tuple[list[Step], list[Operand]]:
        main = fused["main"]
        places: dict[Var, Operand] = dict(zip(main.params, self._params.values(), strict=True))
        *bindings, result = main.body.blocks[0].bindings
        steps = []
        for binding in bindings:
            callee, arguments = binding.value.args
            given = [places[var] for var in arguments.fields]
            symbol = callee.global_symbol if isinstance(callee, relax.ExternFunc) else None
            places[binding.var] = given[0] if symbol == _VIEW else _buffer(binding.var)
            if symbol is None:
                nodes = self._group(grouped, callee.name_hint)
                kernel = Generic(
                    self._core,
                    fused[callee].with_attr("node", 0),
                    [node.op for node in nodes],
                    self.activations,
                )
                unique = list({node.output: node for node in nodes}.values())
                pools = any("pool" in node.op for node in nodes)
                steps.append(
                    Step(kernel, "pool" if pools else "other", unique, [*given, places[binding.var]])
                )
            elif symbol not in (_VIEW, _PLACE):
                step, operands = self._steps[int(symbol.removeprefix("step"))]
                filled = [given.pop(0) if isinstance(each, relax.Var) else each for each in operands]
                steps.append(replace(step, operands=[*filled, places[binding.var]]))
        return steps, [places[var] for var in result.value.fields]
