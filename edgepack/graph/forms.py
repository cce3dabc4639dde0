"""The forms of a weighted layer. Each is a chain of convolutions, its factors, described without weights.

A layer's MACs, its tensors' shapes, its module, its kernels and its dense baseline all follow from that.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgepack.graph.graph import INTEGER_ATTRS, Graph, Node, Shape
from edgepack.graph.window import Window
from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d, LowRankLinear
from edgepack.nn.options import sides
from edgepack.util.dtype import BIT, FLOAT32, INT8, DType

_WINDOW = "stride padding dilation"


@dataclass(frozen=True)
class Factor:
    """One convolution of a form. A matrix product is a 1x1 one down a column of pixels."""

    role: str
    window: Window
    in_channels: int
    out_channels: int
    groups: int = 1
    shared: bool = False
    """If true, the tensor holds the filters of one group, which all groups use."""
    unread: int = 0
    """The filters end in this many input channels that only other layers read."""

    @property
    def shape(self) -> Shape:
        """Return the shape of the filters: `[out, in / groups, height, width]`."""
        filters = self.out_channels // self.groups if self.shared else self.out_channels
        return filters, self.in_channels // self.groups + self.unread, *self.window.kernel

    @property
    def macs(self) -> int:
        """Count the multiply-adds for one image, with the taps that fall on padding."""
        return (
            prod((*self.window.out, *self.window.kernel, self.in_channels, self.out_channels)) // self.groups
        )


@dataclass(frozen=True)
class Form:
    """A layer in one form. The fields up to `padding_mode` are those of the dense layer that it computes."""

    batch: int
    window: Window
    in_channels: int
    out_channels: int
    groups: int = 1
    padding_mode: str = "zeros"
    rank: int = 0
    splits: int = 1
    unread: int = 0

    name: ClassVar[str]
    op: ClassVar[str]
    layer: ClassVar[type[nn.Module]]
    roles: ClassVar[dict[str, int]] = {"weight": 4}
    """This maps the role of each factor's tensor to its number of axes."""
    others: ClassVar[str] = "bias?"
    """The tensors of these roles have one value an output channel. One that ends in `?` may be absent."""
    options: ClassVar[str] = f"{_WINDOW} groups padding_mode"
    """The layer's node has attrs of these names."""
    dtype: ClassVar[DType] = FLOAT32
    """The layer's weights have this type, and it reads its input as this type."""
    on_images: ClassVar[bool] = True
    """If false, the layer works along the last axis."""

    @property
    def factors(self) -> list[Factor]:
        """Return the layer's convolutions in the order of execution. The bias belongs to the last."""
        return [Factor("weight", self.window, self.in_channels, self.out_channels, self.groups)]

    @property
    def shapes(self) -> dict[str, Shape]:
        """Return the shape of each factor's tensor, by role, as a graph and a module hold it."""
        return {factor.role: factor.shape[: self.roles[factor.role]] for factor in self.factors}

    @property
    def weights(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def macs(self) -> int:
        return self.batch * sum(factor.macs for factor in self.factors)

    @property
    def attrs(self) -> dict[str, Any]:
        """Return the attrs that this form's node has beyond a dense layer's."""
        return {}

    def to(self, name: str, rank: int = 0, splits: int = 1) -> "Form":
        """Return the same layer in another form. For a `Linear`, "dense" means "linear"."""
        kind = Linear if name == "dense" and not self.on_images else FORMS[name]
        channels = self.in_channels, self.out_channels, self.groups
        return kind(self.batch, self.window, *channels, self.padding_mode, rank, splits)

    def narrowed(self, inputs: int, outputs: int) -> "Form":
        """Return the layer with these widths. Of grouped layers, only depthwise ones can lose any."""
        groups = inputs if 1 < self.groups == self.in_channels else self.groups
        return replace(self, in_channels=inputs, out_channels=outputs, groups=groups)

    @classmethod
    def read(cls, source: Shape, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]) -> "Form":
        """Read the form from a node's input, attrs and tensors. It is valid if its `shapes` agree."""
        first, last = ((*shapes[list(cls.roles)[i]], 1, 1) for i in (0, -1))
        rank, across = (last[1], last[3]) if len(cls.roles) > 1 else (0, 1)
        if not cls.on_images:
            return cls(1, Window((prod(source[:-1]), 1)), first[1], last[0], rank=rank)
        window, groups = Window.of(attrs, source[2:], (first[2], first[3] * across)), attrs.get("groups", 1)
        return cls(
            source[0], window, first[1] * groups, last[0], groups, attrs.get("padding_mode", "zeros"), rank
        )

    def split_padding(self) -> tuple[tuple[int, int] | str, list[int] | None]:
        """Return the module's `padding` argument, and the `F.pad` widths for what that cannot express."""
        window = self.window
        top, left, bottom, right = window.padding
        if (top, left) == (bottom, right):
            return (top, left), None
        if window.stride == (1, 1) and list(window.padding) == sides("same", window.kernel, window.dilation):
            return "same", None
        rows, columns = min(top, bottom), min(left, right)
        return (rows, columns), [left - columns, right - columns, top - rows, bottom - rows]

    def module(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Build the PyTorch layer with these parameters, by role. A binary one takes its latent weight."""
        sizes: list[Any] = [self.in_channels, self.out_channels]
        arguments = self._arguments("bias" in tensors)
        if self.on_images:
            sizes += [self.window.kernel, self.window.stride, self.split_padding()[0]]
            arguments["dilation"] = self.window.dilation
        with torch.device("meta"):  # Initialising would waste time, and draw on the caller's generator.
            layer = self.layer(*sizes, **arguments)
        paths = {"first": "first.weight", "second": "second.weight", "bias": "second.bias"}
        for role, tensor in tensors.items():
            owner, _, name = (paths[role] if "second" in self.roles else role).rpartition(".")
            setattr(layer.get_submodule(owner), name, tensor)
        return layer

    def _arguments(self, bias: bool) -> dict[str, Any]:
        """Return the arguments that `layer` takes besides its sizes and its window."""
        grouping = {"groups": self.groups, "padding_mode": self.padding_mode} if self.on_images else {}
        return {"bias": bias, **grouping, **self.attrs, **({"rank": self.rank} if self.rank else {})}


class Dense(Form):
    name, op, layer = "dense", "conv2d", nn.Conv2d


class Linear(Form):
    name, op, layer = "linear", "linear", nn.Linear
    roles, options, on_images = {"weight": 2}, "", False


class Binary(Form):
    name, op, layer = "binary", "binary_conv2d", BinaryConv2d
    others, options, dtype = "scale", _WINDOW, BIT

    def _arguments(self, bias: bool) -> dict[str, Any]:
        return {}


class Channel(Form):
    """A `kh x kw` convolution is followed by a 1x1 one."""

    name, op = "channel", "lowrank_conv2d"
    layer: ClassVar[type[nn.Module]] = LowRankConv2d
    roles, options = {"first": 4, "second": 4}, f"form {Form.options}"

    @property
    def factors(self) -> list[Factor]:
        (first, second), middle = self._windows(), self.rank * self.groups
        return [
            Factor("first", first, self.in_channels, middle, self.groups),
            Factor("second", second, middle, self.out_channels, self.groups),
        ]

    @property
    def attrs(self) -> dict[str, Any]:
        return {"form": self.name} if self.on_images else {}

    def _windows(self) -> tuple[Window, Window]:
        return self.window, Window(self.window.out)


class Spatial(Channel):
    """`kh x 1` is followed by `1 x kw`. The paper overlooks that the middle keeps its width."""

    name = "spatial"

    def _windows(self) -> tuple[Window, Window]:
        whole = self.window
        (ky, kx), (sy, sx), (dy, dx) = whole.kernel, whole.stride, whole.dilation
        top, left, bottom, right = whole.padding
        down = Window(whole.size, (ky, 1), (sy, 1), (top, 0, bottom, 0), (dy, 1))
        return down, Window(down.out, (1, kx), (1, sx), (0, left, 0, right), (1, dx))


class FullyConnected(Channel):
    name, op, layer = "fc", "lowrank_linear", LowRankLinear
    roles, options, on_images = {"first": 2, "second": 2}, "", False


class Basis(Form):
    """Every split of the input goes through the same `rank` filters, and a 1x1 combines the responses."""

    name, op, layer = "basis", "basis_conv2d", BasisConv2d
    roles, options = {"basis": 4, "coefficients": 3}, f"{_WINDOW} splits"

    @property
    def factors(self) -> list[Factor]:
        middle = self.splits * self.rank
        return [
            Factor("basis", self.window, self.in_channels, middle, self.splits, True, self.unread),
            Factor("coefficients", Window(self.window.out), middle, self.out_channels),
        ]

    @property
    def shapes(self) -> dict[str, Shape]:
        return super().shapes | {"coefficients": (self.out_channels, self.splits, self.rank)}

    @property
    def attrs(self) -> dict[str, Any]:
        return {"splits": self.splits}

    @classmethod
    def read(cls, source: Shape, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]) -> "Form":
        (rank, depth, *kernel), splits = shapes["basis"], attrs["splits"]
        used = min(depth, source[1] // splits)
        layer = source[0], Window.of(attrs, source[2:], kernel), splits * used, shapes["coefficients"][0]
        return cls(*layer, rank=rank, splits=splits, unread=depth - used)

    def _arguments(self, bias: bool) -> dict[str, Any]:
        return {"bias": bias, "splits": self.splits, "basis_size": self.rank}


FORMS = {kind.name: kind for kind in (Dense, Linear, Spatial, Channel, FullyConnected, Basis, Binary)}
_BY_OP = {kind.op: kind for kind in FORMS.values()}


PRUNE = "prune"
"""This names a dense layer with fewer channels."""
TUCKER = "tucker"
"""This names two layers, not a form of one: a 1x1 convolution to fewer channels, then the channel form."""


def stages(dense: Form, name: str, rank: int = 0, splits: int = 1) -> list[Form]:
    """Return the layers that replace a dense one. Tucker's keep about equal shares of inputs and outputs."""
    if name != TUCKER:
        return [dense.to("dense" if name == PRUNE else name, rank, splits)]
    inputs = min(-(-rank * dense.in_channels // (4 * dense.out_channels)) * 4, dense.in_channels)
    first = Dense(dense.batch, Window(dense.window.size), dense.in_channels, inputs)
    return [first, dense.narrowed(inputs, dense.out_channels).to("channel", rank)]


def kind_of(op: str, attrs: Mapping[str, Any]) -> type[Form] | None:
    """Return the operator's form, or None if it is no weighted layer."""
    return FORMS[attrs["form"]] if op == Channel.op else _BY_OP.get(op)


def tensor_dtype(op: str, role: str) -> DType:
    """Return the type of an operator's tensor, unless it is a factor that is stored in fewer bits."""
    kind = _BY_OP.get(op)
    return kind.dtype if kind and role in kind.roles else FLOAT32


def form_of(graph: Graph, node: Node) -> Form:
    kind = kind_of(node.op, node.attrs)
    assert kind, f"a {node.op} has no form"
    shapes = {role: tuple(graph.tensors[node.tensors[role]].shape) for role in kind.roles}
    return kind.read(graph.shapes[node.inputs[0]], node.attrs, shapes)


def form_of_module(dense: nn.Conv2d | nn.Linear, source: Shape = (1, 1, 1, 1)) -> Form:
    """Return a module's form. Only its MACs and windows depend on `source`, the shape of its input."""
    shapes = {"weight": tuple(dense.weight.shape)}
    if isinstance(dense, nn.Linear):
        return Linear.read(source, {}, shapes)
    padding = sides(dense.padding, dense.kernel_size, dense.dilation)
    return Dense.read(source, vars(dense) | {"padding": padding}, shapes)


def _blank(shape: Shape) -> Tensor:
    return torch.full((), 1 / prod(shape[1:])).expand(shape)


def blank_variant(graph: Graph, node: Node, name: str, rank: int = 0, splits: int = 1) -> Node:
    """Return the node in another form with blank weights, which is enough to time it and needs no SVD.

    Its new tensors, which take no memory, are added to the graph.
    """
    old = form_of(graph, node)
    form, own = old.to(name, rank, splits), node.tensors[old.factors[-1].role]
    keys = {role: f"{own}\0blank {role}" for role in form.roles}  # The calls of one layer share them.
    graph.tensors.update({keys[role]: _blank(shape) for role, shape in form.shapes.items()})
    if "bias" in node.tensors:
        keys["bias"] = node.tensors["bias"]
    known = {"groups": form.groups, "padding_mode": form.padding_mode} | node.attrs | form.attrs
    attrs = {name: known[name] for name in (*form.options.split(), *INTEGER_ATTRS, "macs") if name in known}
    was_int8 = graph.tensor_dtype(own) == INT8
    if was_int8 and form.dtype == FLOAT32:
        for role, shape in form.shapes.items():
            keys[f"{role}_scale"] = f"{keys[role]} scale"
            graph.tensors[keys[role]] = torch.ones((), dtype=torch.int8).expand(shape)
            graph.tensors[keys[f"{role}_scale"]] = torch.full(shape[:1], 1e-3)
        attrs = {"middle": [1.0, 0]} | attrs if len(form.roles) > 1 else attrs
    return replace(node, op=form.op, attrs=attrs, tensors=keys)


def dense_baseline(compressed: Graph) -> Graph | None:
    """Return the network with plain layers in place of the compressed ones, or None if it has none."""
    graph = compressed.copy()
    nodes = [
        node if kind_of(node.op, node.attrs) in (None, Dense, Linear) else blank_variant(graph, node, "dense")
        for node in compressed.nodes
    ]
    return None if nodes == compressed.nodes else replace(graph, nodes=nodes)
