"""Translate an exported ATen program into a graph.

The program is interpreted call by call. A call whose arguments are all known beforehand is simply
computed, which folds such things as weight normalisation. Any other is written out by its rule.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from edgepack.graph.builder import Builder
from edgepack.graph.discrete import typed_input
from edgepack.graph.graph import Graph, Shape
from edgepack.graph.names import LayerNames
from edgepack.graph.vocabulary import MAX_ELEMENTS, Unsupported, require
from edgepack.graph.writer import FAULTS, Unknown, Value
from edgepack.importers.aten_discrete import for_types
from edgepack.importers.aten_rules import RULES, VIEWS, Rule
from edgepack.importers.ends import Ends

BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
"""The exporter keeps a `with torch.no_grad()` or autocast block as a nested graph, which readers inline."""


@dataclass(frozen=True)
class Ref:
    """This argument refers to an input, a stored tensor or the result of an earlier call."""

    name: str


@dataclass(frozen=True)
class TensorLayout:
    shape: Shape
    strides: Shape


@dataclass
class Call:
    target: str
    """A target is like `aten.conv2d.default`, or like `mul` for Python's own arithmetic on sizes."""
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[str | None]
    module: str
    """This is the path of the innermost module that was running."""
    layer: str | None = None
    """The call had this name in the graph from which the module was rebuilt."""


@dataclass
class Program:
    inputs: dict[str, Shape | None] = field(default_factory=dict)
    """An input whose shape is not fixed has None."""
    state: dict[str, tuple[Tensor, str, bool]] = field(default_factory=dict)
    """It holds each stored tensor, its name in the user's model, and whether it is a parameter."""
    calls: list[Call] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    layouts: dict[str, TensorLayout] = field(default_factory=dict)
    """Only values of a fixed shape have a layout."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """Values that are not listed are floats."""
    ports: tuple[Sequence[str], Sequence[str]] = ((), ())
    """These are the names of the inputs and of the outputs, where the model has its own."""
    refusals: list[tuple[str, str]] = field(default_factory=list)
    """Each is a fault that the reader already found, and where it lies."""
    in_eval_mode: bool = False
    """If the program is known to be in eval mode, a norm that takes its input's statistics always does."""


@dataclass
class _Cell:
    """A cell is a tensor as the program sees it. In-place operators may change it, also through a view."""

    content: Any
    base: _Cell | None = None
    derive: Callable[[Any], Any] | None = None
    """This function makes the view from the content of its base."""
    derived_from: Any = None
    stored: str | None = None
    """This names the parameter or buffer that the cell is, or is a view of."""

    def read(self) -> Any:
        if self.base and self.derive and (source := self.base.read()) is not self.derived_from:
            self.content = source if isinstance(source, Unknown) else self.derive(source)
            self.derived_from = source
        return self.content

    def write(self, builder: Builder, content: Any) -> None:
        if self.base and self.derive:
            if isinstance(content, Unknown):
                self.base.write(builder, content)
            else:
                whole = builder.value(self.base.read())
                self.base.write(builder, builder.write_back(whole, self.derive(whole), content))
            self.derived_from = self.base.content
        self.content = content


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"sym_float": float, "sym_int": int, "sym_max": max, "sym_min": min},
    **{"trunc": math.trunc, "floor": math.floor, "ceil": math.ceil},
}
_TOP = "the top level"
_BITWISE = re.compile(r"__(i?)(and|or|xor)__")
_IGNORED = re.compile(r"aten\.(_assert_|sym_constrain_range)|_set_grad_enabled")
_NEEDS_ONLY_SHAPE = re.compile(r"(zeros|ones|full|empty)_like|new_(zeros|ones|full|empty)")
# A file chooses what is computed here, so beyond the rules and PyTorch's plain arithmetic, only these are.
_FOLDABLE = re.compile(
    r"_weight_norm(_interface)?|zeros|ones|full|eye|arange|linspace|scalar_tensor|meshgrid|einsum|outer|v?dot"
    r"|norm|linalg_norm|var_mean|std_mean|cumsum|triu|tril|where|masked_fill|repeat_interleave|floor_divide"
    r"|fake_quantize_per_channel_affine|item|_local_scalar_dense|empty|empty_permuted|"
    + _NEEDS_ONLY_SHAPE.pattern
)
_DATA_DEPENDENT = re.compile(r"nonzero|masked_select|_?unique|item|_local_scalar_dense|nms|cond|while_loop")
_OWNS_TENSORS = re.compile(r"conv|linear|addmm|batch_norm|prelu")


def _overload(target: str) -> Any:
    if re.fullmatch(r"(aten|edgepack)\.(?!__)\w+\.(?!__)\w+", target):
        namespace, name, overload = target.split(".")
        found = getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
        if isinstance(found, torch._ops.OpOverload) and not any(a.is_out for a in found._schema.arguments):
            return found
    return None


def _find(rules: dict[str, Rule], name: str, overload: str) -> Rule | None:
    return rules.get(f"{name}.{overload}") or rules.get(name)


class _Interpreter:
    def __init__(self, program: Program, outputs: Sequence[str]) -> None:
        self.program = program
        self.builder = Builder()
        self.ends = Ends(self.builder, outputs)
        self.cells: dict[str, _Cell] = {}
        modules = {call.module for call in program.calls if "parametrizations" not in call.module.split(".")}
        self.names = LayerNames(modules)

    def run(self, source: str) -> Graph:
        builder, program, ends = self.builder, self.program, self.ends
        for refusal, where in program.refusals:
            builder.refuse(refusal, where)
            ends.can_cut = False
        for name, shape in program.inputs.items():
            builder.layer = "input"
            self.cells[name] = _Cell(
                Unknown() if shape is None else typed_input(builder, shape, self.dtype(name))
            )
        for name, (tensor, label, trainable) in program.state.items():
            tensor = tensor.detach().float() if tensor.is_floating_point() else tensor.detach()
            self.cells[name] = _Cell(builder.label(tensor, label, trainable), stored=label)
        for call in program.calls:
            if _IGNORED.match(call.target):
                continue
            call = replace(
                call, target=_BITWISE.sub(lambda m: f"bitwise_{m[2]}{'_' * len(m[1])}", call.target)
            )
            read = [
                self.cells.get(x.name) for x in tree_leaves([call.args, call.kwargs]) if isinstance(x, Ref)
            ]
            contents = [cell.content for cell in read if cell]
            try:
                self.execute(call)
            except FAULTS as error:
                builder.refuse_call(call.target.removesuffix(".default"), error)
                self.give_up(call)
            self.follow(call, contents)
        outputs = [self.resolve(Ref(name)) for name in program.outputs]
        for name, output in zip(program.ports[1], outputs, strict=False):
            ends.name(name, output, own=True)
        return ends.finish(outputs, source, program.ports)

    def dtype(self, name: object) -> torch.dtype:
        name = name.name if isinstance(name, Ref) else name
        return self.program.dtypes.get(name, torch.float32) if isinstance(name, str) else torch.float32

    def follow(self, call: Call, read: list[Any]) -> None:
        """Name a call's results after its layer, and after each module that they are the last result of."""
        results = [self.cells[name].content for name in call.results if name in self.cells]
        self.ends.follow(read, results)
        layer = self.builder.layer
        for result in results:
            if isinstance(result, Value | Unknown) and layer != _TOP:
                self.ends.name(layer, result)
                for end in (match.start() for match in re.finditer(r"\.", layer)):
                    self.ends.name(layer[:end], result)

    def give_up(self, call: Call) -> None:
        for name in filter(None, call.results):
            layout = self.program.layouts.get(name)
            self.cells[name] = _Cell(self.builder.guess(layout.shape if layout else None))
        written = next(iter([*call.args, *call.kwargs.values()]), None)
        if re.search(r"[^_]_\.\w+$", call.target) and isinstance(written, Ref) and written.name in self.cells:
            cell = self.cells[written.name]
            self.ends.can_cut &= not cell.stored
            cell.write(self.builder, Unknown())

    def resolve(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self.resolve(item) for item in argument]
        if not isinstance(argument, Ref):
            return argument
        return self.builder.use(self.cells[argument.name].read())

    def name_layer(self, call: Call, label: str, arguments: list[Any]) -> str:
        if call.layer:
            return call.layer
        # A layer with children of its own, such as a BN with its activation.
        if call.module in self.names.parents and _OWNS_TENSORS.search(label):
            for name in map(self.builder.name_of, arguments):
                owner, _, attribute = (name or "").rpartition(".")
                if owner and attribute in ("weight", "running_mean"):
                    return owner
        return self.names.of(call.module, label)

    def execute(self, call: Call) -> None:
        builder = self.builder
        op = _overload(call.target)
        parts = call.target.split(".")
        name, overload = (parts[-2], parts[-1]) if len(parts) > 2 else (parts[-1], "")
        in_place = name.endswith("_")
        name = name.removesuffix("_")
        builder.layer = call.module or _TOP
        given = list(call.args) if op is None else self.complete(call, op._schema.arguments)
        arguments = self.resolve(given)
        leaves = tree_leaves(arguments)
        unknown = any(isinstance(leaf, Unknown) for leaf in leaves)
        rule, view = _find(RULES, name, overload), _find(VIEWS, name, overload)
        first = self.cells[given[0].name] if given and isinstance(given[0], Ref) else None

        if call.target in _ARITHMETIC or (op and name == "sym_size"):
            if unknown:
                return self.give_up(call)
            if op:
                return self.bind(call, arguments[0].shape[arguments[1]])
            require(all(isinstance(leaf, int | float) for leaf in leaves), "it should compute on sizes")
            return self.bind(call, _ARITHMETIC[call.target](*arguments))
        if in_place and not view and first and first.stored:
            require(first.stored.endswith("num_batches_tracked"), f"it changes {first.stored} on every run")
            return self.bind(call, first.read())
        if op and not unknown:
            if _NEEDS_ONLY_SHAPE.fullmatch(name):
                arguments[0] = _stand_in(arguments[0], self.dtype(given[0]))
            elif name in ("type_as", "expand_as", "view_as") or (name, overload) == ("to", "other"):
                arguments[1] = _stand_in(arguments[1], self.dtype(given[1]))
            leaves = tree_leaves(arguments)
            if not any(isinstance(leaf, Value) for leaf in leaves):
                return self.fold(call, op, name, rule, view, arguments, first)

        builder.layer = self.name_layer(call, name.strip("_"), arguments)
        if op is None or rule is None:
            if not (unknown and _NEEDS_ONLY_SHAPE.fullmatch(name)):
                dynamic = _DATA_DEPENDENT.match(name)
                raise Unsupported(
                    "a dynamic shape or branch: it depends on the input's values" if dynamic else ""
                )
            return self.give_up(call)
        if unknown:
            return self.give_up(call)
        types = [self.dtype(each) for each in tree_leaves(given) if isinstance(each, Ref)]
        if special := for_types(name, types, self.dtype(call.results[0]), leaves):
            rule, view = special, None
        result = rule(builder, *arguments)
        self.require_recorded_shapes(call, result)
        if in_place and not view and first:
            first.write(builder, result)
            self.cells.update(dict.fromkeys(filter(None, call.results), first))
        elif view and first and self.shares_memory(call, name, given):
            self.bind_views(call, result, first, view, arguments[1:])
        else:
            self.bind(call, result)

    def complete(self, call: Call, schema: list[Any]) -> list[Any]:
        named = {a.name: call.kwargs.get(a.name, a.default_value) for a in schema}
        named.update(zip(list(named), call.args, strict=False))
        require(len(call.args) <= len(schema), f"it has {len(call.args)} arguments")
        for name in call.kwargs:
            require(name in named, f"its argument {name} is not known to PyTorch {torch.__version__}")
        own_statistics = named.get("training") or named.get("use_input_stats")
        if self.program.in_eval_mode and own_statistics and "running_mean" in named:
            named.update(running_mean=None, running_var=None)
        return list(named.values())

    def require_recorded_shapes(self, call: Call, result: Any) -> None:
        """Raise if a result's shape is not what the exporter saw, which shows a rule that misread it."""
        for name, value in zip(call.results, tree_leaves(result), strict=False):
            layout = self.program.layouts.get(name or "")
            if layout and isinstance(value, Value) and value.shape != layout.shape:
                raise Unsupported(f"edgepack makes its result {list(value.shape)}, not {list(layout.shape)}")

    def fold(
        self,
        call: Call,
        op: Any,
        name: str,
        rule: Rule | None,
        view: Rule | None,
        arguments: list[Any],
        first: Any,
    ) -> None:
        plain = {torch.Tag.pointwise, torch.Tag.reduction} & set(op.tags)
        require(rule or plain or _FOLDABLE.fullmatch(name), "")
        for result in filter(None, call.results):
            layout = self.program.layouts.get(result)
            require(not layout or math.prod(layout.shape) <= MAX_ELEMENTS, "its result is too large")
        if "dropout" in name:  # as in eval mode, whatever mode the file was exported in
            return self.bind(call, arguments[0])
        schema = op._schema.arguments
        arguments = [_on_cpu(argument) for argument in arguments]
        keywords = {a.name: value for a, value in zip(schema, arguments, strict=True) if a.kwarg_only}
        result = op(*arguments[: len(schema) - len(keywords)], **keywords)
        if "empty" in name:
            result.zero_()
        if name.startswith("fake_quantize") and isinstance(result, Tensor):
            self.builder.in_steps(result, torch.as_tensor(arguments[1]))
            self.builder.label(result, f"{call.module.rpartition('.')[0]}.weight", False)
        if view and first and isinstance(result, Tensor):
            self.builder.derived(arguments[0], result)
        pieces = result if isinstance(result, list | tuple) else [result]
        if (
            view
            and first
            and all(piece._is_view() or piece is arguments[0] or name == "detach" for piece in pieces)
        ):
            self.bind_views(call, result, first, view, arguments[1:])
        elif first and result is arguments[0]:
            self.cells.update(dict.fromkeys(filter(None, call.results), first))
        else:
            self.bind(call, result)

    def shares_memory(self, call: Call, name: str, given: list[Any]) -> bool:
        """Return whether a view shares its input's memory. Some copy after all, depending on the strides."""
        before, after = (self.program.layouts.get(n or "") for n in (given[0].name, call.results[0]))
        if name == "to" and given[-2] is True:  # copy=True
            return False
        if before is None or after is None or before == after:
            return True
        if name in ("reshape", "reshape_as", "flatten"):
            try:
                torch.empty_strided(before.shape, before.strides, device="meta").view(after.shape)
            except RuntimeError:
                return False
        return name not in ("contiguous", "to")

    def bind(self, call: Call, result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        for index, name in enumerate(call.results):
            if name:
                given = index < len(results)
                self.cells[name] = _Cell(results[index] if given else self.builder.withheld(call.target))

    def bind_views(self, call: Call, result: Any, base: _Cell, view: Rule, options: list[Any]) -> None:
        several = isinstance(result, list | tuple)
        for index, name in enumerate(call.results):

            def derive(source: Any, index: int = index) -> Any:
                made = view(self.builder, self.builder.value(source), *options)
                return made[index] if several else made

            if name:
                self.cells[name] = _Cell(
                    result[index] if several else result, base, derive, base.read(), base.stored
                )


def _stand_in(value: Any, dtype: torch.dtype) -> Any:
    """Return a tensor with a value's shape and type, for an operator that reads nothing else of it."""
    return torch.zeros((), dtype=dtype).expand(value.shape) if isinstance(value, Value) else value


def _on_cpu(argument: Any) -> Any:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def module_path(recorded: str) -> str:
    """Undo the exporter's `features.slice(None, 3, None)._modules.0` for `self.features[:3][0]`."""
    return re.sub(r"slice\([^)]*\)\.(_modules\.)?", "", recorded)


def translate(program: Program, source: str, outputs: Sequence[str] = ()) -> Graph:
    """Return the program's graph, or raise one error that names all that cannot be translated."""
    with torch.no_grad():
        return _Interpreter(program, outputs).run(source)
