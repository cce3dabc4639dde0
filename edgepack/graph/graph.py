"""The graph that every model becomes, whatever file it came from.

A graph is data: a list of operators from the closed vocabulary below, typed values in PyTorch's
layout with static shapes, and named tensors. Each operator has one output. Axes are non-negative,
2-D options are `[height, width]`, and `padding` is `[top, left, bottom, right]`.

    operator            attrs                                           tensors (? may be absent)
    conv2d              stride padding dilation groups padding_mode     weight bias?
    conv_transpose2d    stride padding output_padding dilation groups   weight bias?
    linear                                                              weight bias?
    lowrank_conv2d      form, and those of conv2d                       first second bias?
    lowrank_linear                                                      first second bias?
    basis_conv2d        stride padding dilation splits                  basis coefficients bias?
    binary_conv2d       stride padding dilation                         weight (bool, True is +1) scale
    batch_norm          eps momentum                                    weight? bias? running_mean running_var
    prelu                                                               weight
    dropout             p channelwise
    constant            trainable (a parameter of the user's model)     value
    max_pool2d          kernel stride padding dilation ceil_mode
    avg_pool2d          kernel stride padding ceil_mode count_include_pad divisor (or None)
    adaptive_avg_pool2d, adaptive_max_pool2d    (the size is the output's)
    resize              mode (nearest, nearest-exact, bilinear) align_corners scales (or None)
    pixel_shuffle, pixel_unshuffle              factor
    pad                 before after (one entry an axis) mode (constant, reflect, replicate, circular) value
    reshape, expand     (the shape is the output's)
    permute             axes
    slice               axis start stop step
    concat              axis
    mean, sum, amax, amin                       axes keepdim
    softmax, log_softmax                        axis
    layer_norm          eps             (along the last axis; its scale and shift follow as mul and add)
    matmul
    quantise            scale zero as_rows?     (to the nearest of (q - zero) * scale, for q from -128 to 127)
    add, sub, mul, div, maximum, minimum        (broadcasting; a scalar operand is a constant)
    greater, greater_equal, equal, not_equal    (broadcasting; 1 for true and 0 for false)
    where               (broadcasting; its second input where its first is not 0, else its third)
    top_indices         axis count                                      (these three: see nn/indexing.py)
    gather              axis
    suppress            count overlap threshold
    clamp               min max (either may be None); ReLU, ReLU6 and hardtanh are clamps
    leaky_relu          slope
    elu                 alpha
    gelu                approximate (none, tanh)
    pow                 exponent
    softplus            beta threshold
    sigmoid, silu, tanh, hardswish, hardsigmoid, mish, exp, log, sqrt, abs, erf, floor, round (halves to even)

Normalisations that take their statistics from the input (group, instance, local response) are otherwise
written out in these operators. A basis is `[m, p, kh, kw]`, of which a layer reads the first
`in_channels / splits` of p; its coefficients are `[out_channels, splits, m]`.

A float layer's factors may be stored as float16, or as int8 with a tensor `ROLE_scale` of one scale a filter.
A layer of two int8 factors may have the attr `middle`, the scale and zero of the map between them. With the
attr `sum_fraction`, an int8 layer gives the activation after it 16-bit values with that many bits below the
point. With `as_rows`, a `quantise` gives int8 just where it stands and in PyTorch's layout, as a linear layer
reads it. What such a graph computes is its integer form: see `integer/form.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

from edgepack.util.dtype import FLOAT32, DType

if TYPE_CHECKING:
    import torch

    from edgepack.nn.integer import QuantParams

Shape = tuple[int, ...]
INTEGER_ATTRS = ("middle", "sum_fraction")
"""A layer has these attrs only for its integer form."""


def channels_first(shape: Shape) -> Shape:
    """Return a channels-last picture's shape as batch, channels, height and width. Any other stays."""
    is_last = len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4)
    return (shape[0], shape[3], *shape[1:3]) if is_last else shape


@dataclass(frozen=True)
class Node:
    op: str
    layer: str
    """The user knows the node by this: the module's path, or a function's parent's path and its operator."""
    inputs: tuple[str, ...]
    output: str
    attrs: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    """This maps a role in the table above to a key of `Graph.tensors`. A shared tensor has one key."""
    dtype: DType = FLOAT32
    # Only a graph's integer form has these, which follow from the rest of the graph.
    qparams: QuantParams | None = field(default=None, repr=False)
    """These are the scale and zero point of the output, if it is quantised."""
    integer: Callable[..., torch.Tensor] | None = field(default=None, repr=False, compare=False)
    """The node computes this in place of its operator. It is a definition from `edgepack.nn.integer`."""

    @property
    def zero(self) -> int:
        """Return the number that stands for zero in the output."""
        return self.qparams.zero if self.qparams else 0

    def renamed(self, old: str, new: str) -> Node:
        output, *inputs = (new if name == old else name for name in (self.output, *self.inputs))
        return replace(self, output=output, inputs=tuple(inputs))


@dataclass(frozen=True)
class Graph:
    """A graph works out its wiring once, so for other nodes make another graph, with `replace`."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    """The nodes are in the order of execution."""
    shapes: dict[str, Shape]
    tensors: dict[str, torch.Tensor]
    input_dtype: DType = FLOAT32
    packed: Mapping[str, Callable[[], Any]] = field(default_factory=dict, repr=False, compare=False)
    """`packed.packed_form` finds a tensor's `Packed` here by its content, so an edited one has none."""

    def copy(self) -> Graph:
        return replace(self, shapes=dict(self.shapes), tensors=dict(self.tensors))

    def dtype(self, name: str) -> DType:
        return self.input_dtype if name in self.inputs else self.producers[name].dtype

    def nbytes(self, name: str) -> int:
        return self.dtype(name).nbytes(prod(self.shapes[name]))

    def tensor_dtype(self, key: str) -> DType:
        return DType.of(self.tensors[key].dtype)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """Return the nodes that read each value. One that reads it twice is listed twice."""
        found: dict[str, list[Node]] = {name: [] for name in (*self.inputs, *self.producers)}
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return found

    def sole_consumer(self, name: str, *ops: str) -> Node | None:
        """Return the only node that needs a value, if there is one and it is among any `ops` given."""
        nodes = self.consumers[name]
        alone = len(nodes) == 1 and name not in self.outputs
        return nodes[0] if alone and (not ops or nodes[0].op in ops) else None

    def made_by(self, name: str, *ops: str) -> Node | None:
        node = self.producers.get(name)
        return node if node and node.op in ops else None

    def scalar(self, name: str) -> torch.Tensor | None:
        """Return the value's tensor, if it is a constant of one element."""
        constant = self.made_by(name, "constant")
        return self.tensors[constant.tensors["value"]] if constant and prod(self.shapes[name]) == 1 else None

    def last_read_by(self, node: Node) -> set[str]:
        """Return the values that nothing needs after this node."""
        return {name for name in node.inputs if self.consumers[name][-1] is node} - set(self.outputs)

    def sources(self, names: Iterable[str]) -> set[str]:
        """Return these values and all that they are computed from."""
        found = set(names)
        for node in reversed(self.nodes):
            if node.output in found:
                found.update(node.inputs)
        return found

    def dependents(self, names: Iterable[str]) -> set[str]:
        """Return these values and all that are computed from them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.add(node.output)
        return found

    def live(self) -> Graph:
        """Return the graph without the nodes, shapes and tensors that no output depends on."""
        needed = self.sources([*self.inputs, *self.outputs])
        nodes = [node for node in self.nodes if node.output in needed]
        shapes = {name: shape for name, shape in self.shapes.items() if name in needed}
        tensors = {key: self.tensors[key] for node in nodes for key in node.tensors.values()}
        return replace(self, nodes=nodes, shapes=shapes, tensors=tensors)
