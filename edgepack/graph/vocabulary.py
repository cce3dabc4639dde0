"""The rules of each operator in `graph.py`: its inputs, options and tensors, and the shape that it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cache, reduce
from math import floor, prod
from typing import Any

from edgepack.graph.forms import FORMS, Form, kind_of
from edgepack.graph.graph import Shape
from edgepack.graph.window import Window
from edgepack.nn.curves import FRACTIONS
from edgepack.nn.integer import HIGH, LOW, SCALES
from edgepack.util.dtype import FLOAT32

MAX_AXES = 8
MAX_ELEMENTS = 2**29
"""This limits one tensor, and all of a file's weights."""
MAX_BYTES = FLOAT32.nbytes(MAX_ELEMENTS)
MAX_WHOLE = 2**24
"""Up to here float32 holds every whole number, and so every index."""
MAX_ROW = 4096
"""A kernel sums a row in one vector, which on a longer row would round too often."""
MAX_TOP = 4096
MAX_KEPT_BOXES = 2**20


class Unsupported(Exception):
    """A graph cannot hold this operator, or this use of it. Whoever catches it adds the layer's name."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Use:
    op: str
    inputs: Sequence[Shape]
    attrs: Mapping[str, Any]
    tensors: Mapping[str, Shape]
    stated: Shape
    """Some operators take their output's shape as given here."""

    @property
    def x(self) -> Shape:
        return self.inputs[0]

    @property
    def image(self) -> Shape:
        require(len(self.x) == 4, f"its input is {list(self.x)}, not [batch, channels, height, width]")
        return self.x

    def tensor(self, role: str, axes: int) -> Shape:
        shape = self.tensors[role]
        require(len(shape) == axes, f"its {role} is {list(shape)}, which should have {axes} axes")
        return shape

    def vectors(self, size: int, *roles: str) -> None:
        for role in roles:
            require(self.tensors.get(role, (size,)) == (size,), f"its {role} should hold {size} values")

    def channels(self, expected: int, axis: int = 1) -> None:
        require(self.x[axis] == expected, f"it takes {expected} channels, but its input is {list(self.x)}")

    def axis(self) -> int:
        require(self.attrs["axis"] < len(self.x), f"its input has no axis {self.attrs['axis']}")
        return self.attrs["axis"]


def _windows(use: Use, window: Window) -> Shape:
    sizes = list(window.out)
    # ceil_mode adds a partial window; as in PyTorch, no window may then start beyond the input.
    for axis in (0, 1) if use.attrs.get("ceil_mode") else ():
        last = -(-window.room(axis) // window.stride[axis])
        sizes[axis] = last + (window.tap(axis, last, 0) < window.size[axis])
    require(min(sizes) > 0, f"its input {list(use.x)} is smaller than its window")
    return tuple(sizes)


def _check_border(mode: str, size: int, before: int, after: int) -> None:
    reach = {"reflect": size - 1, "circular": size}.get(mode, MAX_ELEMENTS)
    require(max(before, after) <= reach, f"its {mode} padding is wider than its input")


def _form(use: Use, source: Shape) -> Form:
    kind = kind_of(use.op, use.attrs)
    assert kind
    shapes = {role: use.tensor(role, axes) for role, axes in kind.roles.items()}
    form = kind.read(source, use.attrs, shapes)
    mismatch = "its coefficients do not match its basis" if "basis" in shapes else "its factors do not match"
    require(form.shapes == shapes, mismatch)
    use.vectors(form.out_channels, "bias", "scale")
    for role, shape in shapes.items():
        use.vectors(shape[0], f"{role}_scale")
    return form


def _conv(use: Use) -> Shape:
    form = _form(use, use.image)
    use.channels(form.in_channels)
    outputs, groups = form.out_channels, form.groups
    require(outputs % groups == 0, f"{groups} groups do not divide its {outputs} filters")
    if form.padding_mode != "zeros" or form.dtype != FLOAT32:  # No zeros can be put in front of these.
        require(form.split_padding()[1] is None, "its padding differs between opposite sides")
        for axis, size in enumerate(form.window.size):
            _check_border(form.padding_mode, size, *form.window.padding[axis::2])
    return (form.batch, outputs, *_windows(use, form.window))


def _conv_transpose(use: Use) -> Shape:
    channels, outputs, *kernel = use.tensor("weight", 4)
    stride, padding, extra, dilation, groups = (
        use.attrs[name] for name in ("stride", "padding", "output_padding", "dilation", "groups")
    )
    batch, _, *sizes = use.image
    use.channels(channels)
    use.vectors(outputs * groups, "bias")
    require(channels % groups == 0, f"{groups} groups do not divide its {channels} channels")
    require(padding[:2] == padding[2:], "its padding differs between opposite sides")
    for i in range(2):
        require(extra[i] < max(stride[i], dilation[i]), "its output padding is not below its stride")
        sizes[i] = (sizes[i] - 1) * stride[i] - 2 * padding[i] + dilation[i] * (kernel[i] - 1) + extra[i] + 1
    return (batch, outputs * groups, *sizes)


def _linear(use: Use) -> Shape:
    form = _form(use, use.x)
    features = form.in_channels
    require(use.x[-1:] == (features,), f"it takes {features} features, but its input is {list(use.x)}")
    return (*use.x[:-1], form.out_channels)


def _batch_norm(use: Use) -> Shape:
    require(2 <= len(use.x) <= 5, f"its input is {list(use.x)}, which should have 2 to 5 axes")
    use.channels(*use.tensor("running_mean", 1))
    use.vectors(use.x[1], "weight", "bias", "running_var")
    return use.x


def _prelu(use: Use) -> Shape:
    require(use.tensor("weight", 1) in ((1,), use.x[1:2]), "it needs one slope, or one for each channel")
    return use.x


def _pool(use: Use) -> Shape:
    return (*use.image[:2], *_windows(use, Window.of(use.attrs, use.image[2:], use.attrs["kernel"])))


RESIZE_TAPS = {"nearest": 1, "nearest-exact": 1, "bilinear": 2, "bicubic": 4}
"""Each mode of `resize` weighs so many neighbours along an axis."""


def _resized(use: Use) -> Shape:
    batch, channels, *sizes = use.image
    if use.attrs.get("scales"):
        return (batch, channels, *(floor(n * s) for n, s in zip(sizes, use.attrs["scales"], strict=True)))
    require(len(use.stated) == 4, "its output should have 4 axes")
    return (batch, channels, *use.stated[2:])


def _pixel_shuffle(use: Use) -> Shape:
    (batch, channels, height, width), factor = use.image, use.attrs["factor"]
    require(channels % factor**2 == 0, f"{factor**2} does not divide its {channels} channels")
    return (batch, channels // factor**2, height * factor, width * factor)


def _pixel_unshuffle(use: Use) -> Shape:
    (batch, channels, height, width), factor = use.image, use.attrs["factor"]
    require(height % factor == width % factor == 0, f"{factor} does not divide its {height}x{width} input")
    return (batch, channels * factor**2, height // factor, width // factor)


def _pad(use: Use) -> Shape:
    before, after = use.attrs["before"], use.attrs["after"]
    require(len(before) == len(after) == len(use.x), "it needs a padding for each axis")
    borders = list(zip(use.x, before, after, strict=True))
    for border in borders:
        _check_border(use.attrs["mode"], *border)
    return tuple(map(sum, borders))


def _reshape(use: Use) -> Shape:
    require(prod(use.stated) == prod(use.x), f"{list(use.x)} cannot be reshaped to {list(use.stated)}")
    return use.stated


def broadcast(first: Shape, second: Shape) -> Shape:
    axes = max(len(first), len(second))
    pairs = list(zip(*((1,) * (axes - len(shape)) + shape for shape in (first, second)), strict=True))
    require(all(a == b or 1 in (a, b) for a, b in pairs), f"{list(first)} and {list(second)} do not match")
    return tuple(map(max, pairs))


def _expand(use: Use) -> Shape:
    require(broadcast(use.x, use.stated) == use.stated, f"{list(use.x)} cannot grow to {list(use.stated)}")
    return use.stated


def _permute(use: Use) -> Shape:
    require(sorted(use.attrs["axes"]) == list(range(len(use.x))), "it should name every axis once")
    return tuple(use.x[axis] for axis in use.attrs["axes"])


def _slice(use: Use) -> Shape:
    axis, (start, stop, step) = use.axis(), (use.attrs[name] for name in ("start", "stop", "step"))
    require(start < stop <= use.x[axis], f"it takes {start}:{stop} of an axis of {use.x[axis]}")
    return (*use.x[:axis], len(range(start, stop, step)), *use.x[axis + 1 :])


def _concat(use: Use) -> Shape:
    axis = use.axis()
    rests = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in use.inputs}
    require(len(rests) == 1, f"its inputs {[list(shape) for shape in use.inputs[:8]]} do not match")
    return (*use.x[:axis], sum(shape[axis] for shape in use.inputs), *use.x[axis + 1 :])


def _reduce(use: Use) -> Shape:
    axes = use.attrs["axes"]
    require(axes and len(set(axes)) == len(axes) and max(axes) < len(use.x), "its axes are not its input's")
    return tuple(1 if i in axes else n for i, n in enumerate(use.x) if use.attrs["keepdim"] or i not in axes)


def _softmax(use: Use) -> Shape:
    use.axis()
    return use.x


def is_short_row(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-1] <= MAX_ROW


def _layer_norm(use: Use) -> Shape:
    require(is_short_row(use.x), f"its input {list(use.x)} is not rows of at most {MAX_ROW:,} values")
    return use.x


def _matmul(use: Use) -> Shape:
    a, b = use.inputs
    require(min(len(a), len(b)) >= 2 and a[-1] == b[-2], f"{list(a)} and {list(b)} cannot be multiplied")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def _indexed_axis(use: Use) -> int:
    require(use.x[use.axis()] <= MAX_WHOLE, f"it indexes over {MAX_WHOLE:,} places")
    return use.axis()


def _top_indices(use: Use) -> Shape:
    axis, count = _indexed_axis(use), use.attrs["count"]
    require(count <= min(use.x[axis], MAX_TOP), f"it takes {count} of {use.x[axis]}; the limit is {MAX_TOP}")
    return (*use.x[:axis], count, *use.x[axis + 1 :])


def _gather(use: Use) -> Shape:
    axis, indices = _indexed_axis(use), use.inputs[1]
    require(len(indices) == len(use.x), "its indices have other axes than its input")
    return _expand(replace(use, inputs=[indices], stated=(*use.x[:axis], indices[axis], *use.x[axis + 1 :])))


def _suppress(use: Use) -> Shape:
    boxes, scores = use.inputs
    fits = len(scores) == 3 and boxes == (scores[0], scores[2], 4) and scores[2] <= MAX_WHOLE
    require(fits, f"its boxes {list(boxes)} and scores {list(scores)} do not match")
    rows = scores[0] * scores[1] * use.attrs["count"]
    require(
        rows <= MAX_KEPT_BOXES, f"it may keep {rows:,} boxes; state a bound of at most {MAX_KEPT_BOXES:,}"
    )
    return (rows, 3)


class Trait(Flag):
    NONE = 0
    CHANNELWISE = auto()
    """Each channel of its output comes from that channel of its one input."""
    POINTWISE = auto()
    """Each element comes from that element, by a function that needs no tensor: an activation."""
    RECTIFIES = auto()
    """It is monotone about zero, or nearly: its input's sign says which side of zero its output is on."""
    BROADCASTS = auto()
    """It works element by element, between its inputs."""
    WHOLE = auto()
    """It gives whole numbers: indices, or 0 and 1 for false and true."""
    REDUCES = auto()
    VIEW = auto()
    """It only selects or rearranges elements, each at most once."""
    MODULE = auto()
    """In a rebuilt model it is a submodule."""


@dataclass(frozen=True)
class Operator:
    shape: Callable[[Use], Shape] = lambda use: use.x
    attrs: str = ""
    tensors: str = ""
    """`attrs` lists names and `tensors` roles. In both, one that ends in `?` may be absent."""
    inputs: int | None = 1
    """None stands for one or more inputs."""
    traits: Trait = Trait.NONE


def _weighted(kind: type[Form]) -> Operator:
    scales = [f"{role}_scale?" for role in kind.roles if kind.dtype == FLOAT32]
    tensors, attrs = (
        " ".join([*kind.roles, kind.others, *scales]),
        " ".join([kind.options, *("sum_fraction?", "middle?")[: len(scales)]]),
    )
    return Operator(_conv if kind.on_images else _linear, attrs, tensors, traits=Trait.MODULE)


def _by_channel(shape: Callable[[Use], Shape], attrs: str = "") -> Operator:
    return Operator(shape, attrs, traits=Trait.CHANNELWISE)


_WINDOW = "stride padding dilation"
_SCALING = Trait.MODULE | Trait.CHANNELWISE
_ACTIVATION = Trait.POINTWISE | Trait.CHANNELWISE
_RECTIFIER = _ACTIVATION | Trait.RECTIFIES

OPERATORS: dict[str, Operator] = {
    **{kind.op: _weighted(kind) for kind in FORMS.values()},
    "conv_transpose2d": Operator(
        _conv_transpose, f"{_WINDOW} output_padding groups", "weight bias?", traits=Trait.MODULE
    ),
    "batch_norm": Operator(
        _batch_norm, "eps momentum", "weight? bias? running_mean running_var", traits=_SCALING
    ),
    "prelu": Operator(_prelu, "", "weight", traits=_SCALING | Trait.RECTIFIES),
    "dropout": Operator(attrs="p channelwise", traits=_SCALING | Trait.VIEW),
    "constant": Operator(lambda use: use.tensors["value"], "trainable", "value", inputs=0),
    "max_pool2d": _by_channel(_pool, f"kernel {_WINDOW} ceil_mode"),
    "avg_pool2d": _by_channel(_pool, "kernel stride padding ceil_mode count_include_pad divisor"),
    "adaptive_avg_pool2d": _by_channel(_resized),
    "adaptive_max_pool2d": _by_channel(_resized),
    "resize": _by_channel(_resized, "mode align_corners scales"),
    "pixel_shuffle": Operator(_pixel_shuffle, "factor"),
    "pixel_unshuffle": Operator(_pixel_unshuffle, "factor"),
    "pad": Operator(_pad, "before after mode value"),
    "reshape": Operator(_reshape, traits=Trait.VIEW),
    "expand": Operator(_expand),
    "permute": Operator(_permute, "axes", traits=Trait.VIEW),
    "slice": Operator(_slice, "axis start stop step", traits=Trait.VIEW),
    "concat": Operator(_concat, "axis", inputs=None),
    "softmax": Operator(_softmax, "axis"),
    "log_softmax": Operator(_softmax, "axis"),
    "layer_norm": Operator(_layer_norm, "eps"),
    "matmul": Operator(_matmul, inputs=2),
    "quantise": Operator(attrs="scale zero as_rows?"),
    "top_indices": Operator(_top_indices, "axis count", traits=Trait.WHOLE),
    "gather": Operator(_gather, "axis", inputs=2),
    "suppress": Operator(_suppress, "count overlap threshold", inputs=2, traits=Trait.WHOLE),
    "where": Operator(lambda use: reduce(broadcast, use.inputs), inputs=3, traits=Trait.BROADCASTS),
    **dict.fromkeys(
        ("greater", "greater_equal", "equal", "not_equal"),
        Operator(lambda use: broadcast(*use.inputs), inputs=2, traits=Trait.BROADCASTS | Trait.WHOLE),
    ),
    **dict.fromkeys(("floor", "round"), Operator(traits=_ACTIVATION | Trait.WHOLE)),
    "clamp": Operator(attrs="min max", traits=_RECTIFIER),
    "leaky_relu": Operator(attrs="slope", traits=_RECTIFIER),
    "elu": Operator(attrs="alpha", traits=_RECTIFIER),
    "gelu": Operator(attrs="approximate", traits=_RECTIFIER),
    "pow": Operator(attrs="exponent", traits=_ACTIVATION),
    "softplus": Operator(attrs="beta threshold", traits=_ACTIVATION),
    **dict.fromkeys(("silu", "hardswish", "mish"), Operator(traits=_RECTIFIER)),
    **dict.fromkeys(
        ("sigmoid", "tanh", "hardsigmoid", "exp", "log", "sqrt", "abs", "erf"), Operator(traits=_ACTIVATION)
    ),
    **dict.fromkeys(("mean", "sum", "amax", "amin"), Operator(_reduce, "axes keepdim", traits=Trait.REDUCES)),
    **dict.fromkeys(
        ("add", "sub", "mul", "div", "maximum", "minimum"),
        Operator(lambda use: broadcast(*use.inputs), inputs=2, traits=Trait.BROADCASTS),
    ),
}


@cache
def having(trait: Trait) -> tuple[str, ...]:
    return tuple(op for op, operator in OPERATORS.items() if trait in operator.traits)


UNARY = tuple(op for op in having(Trait.POINTWISE) if not OPERATORS[op].attrs)
"""These activations have no options, and PyTorch calls them by the same names."""


_Check = Callable[[Any], bool]


def _integer(least: int) -> _Check:
    return lambda value: type(value) is int and least <= value <= MAX_ELEMENTS


def _list(item: _Check, *lengths: int) -> _Check:
    allowed = lengths or range(MAX_AXES + 1)
    return lambda value: type(value) is list and len(value) in allowed and all(map(item, value))


def _real(least: float = float("-inf"), most: float = float("inf")) -> _Check:
    return lambda value: type(value) is float and least <= value <= most


def _optional(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _are_qparams(value: Any) -> bool:
    return (
        type(value) is list and len(value) == 2 and _OPTIONS["scale"](value[0]) and _OPTIONS["zero"](value[1])
    )


_OPTIONS: dict[str, _Check] = {
    **dict.fromkeys(("stride", "dilation", "kernel"), _list(_integer(1), 2)),
    **dict.fromkeys(("groups", "splits", "factor", "step", "count"), _integer(1)),
    **dict.fromkeys(("axis", "start", "stop"), _integer(0)),
    **dict.fromkeys(("before", "after", "axes"), _list(_integer(0))),
    **dict.fromkeys(("value", "slope", "alpha", "exponent", "beta", "threshold"), _real()),
    **dict.fromkeys(("p", "momentum", "eps", "overlap"), _real(0, 1)),
    **dict.fromkeys(("min", "max"), _optional(_real())),
    **dict.fromkeys(
        ("channelwise", "trainable", "ceil_mode", "count_include_pad", "align_corners", "keepdim"),
        lambda value: type(value) is bool,
    ),
    "as_rows": lambda value: value is True,
    "scale": _real(*SCALES),
    "zero": lambda value: type(value) is int and LOW <= value <= HIGH,
    "middle": _are_qparams,
    "sum_fraction": lambda value: type(value) is int and value in FRACTIONS,
    "padding": _list(_integer(0), 4),
    "output_padding": _list(_integer(0), 2),
    "divisor": _optional(_integer(1)),
    "scales": _optional(_list(_real(1e-6, 1e6), 2)),
    "form": [name for name, kind in FORMS.items() if kind.op == "lowrank_conv2d"].__contains__,
    "approximate": ("none", "tanh").__contains__,
    "padding_mode": ("zeros", "reflect", "replicate", "circular").__contains__,
    "pad.mode": ("constant", "reflect", "replicate", "circular").__contains__,
    "resize.mode": RESIZE_TAPS.__contains__,
}


def check_shape(shape: Sequence[int]) -> Shape:
    require(len(shape) <= MAX_AXES, f"a tensor has {len(shape)} axes; the limit is {MAX_AXES}")
    require(all(type(size) is int and size > 0 for size in shape), f"the shape {list(shape)} is empty")
    require(prod(shape) <= MAX_ELEMENTS, f"the shape {list(shape)} has over {MAX_ELEMENTS:,} elements")
    return tuple(shape)


def _require_names(what: str, given: Mapping[str, Any], listed: str) -> None:
    names = listed.split()
    needed, allowed = {name for name in names if name[-1] != "?"}, {name.rstrip("?") for name in names}
    require(needed <= set(given) <= allowed, f"its {what} should be: {listed or 'none'}")


def output_shape(use: Use) -> Shape:
    """Return the output's shape, or raise `Unsupported` unless this is a valid use of a known operator."""
    require(use.op in OPERATORS, "it is not one of edgepack's operators")
    operator = OPERATORS[use.op]
    count = len(use.inputs)
    require(count > 0 if operator.inputs is None else count == operator.inputs, f"it has {count} inputs")
    _require_names("options", use.attrs, operator.attrs)
    for name, value in use.attrs.items():
        if not (_OPTIONS.get(name) or _OPTIONS[f"{use.op}.{name}"])(value):
            raise Unsupported(f"its {name} cannot be {value!r:.60}")
    _require_names("tensors", use.tensors, operator.tensors)
    for shape in use.tensors.values():
        check_shape(shape)
    return check_shape(operator.shape(use))
