"""Describe the layers that a method may replace, and the budgets that it has to keep."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import ceil

from torch import nn

from edgepack.graph.counts import node_macs
from edgepack.graph.forms import Form, form_of, kind_of, stages
from edgepack.graph.graph import Node
from edgepack.models.model import Model
from edgepack.util.dtype import FLOAT32, DType
from edgepack.util.errors import EdgepackError

NEGLIGIBLE = 0.02
"""Layers that hold less than this share of a cost are not worth compressing."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer is a convolution, dense layer or matrix product."""

    name: str
    nodes: tuple[Node, ...]
    """There is a node for each time that the layer runs."""
    macs: int
    weights: int
    """Biases do not count, and a shared weight counts at its first use."""
    reads_input: bool
    """It says whether the layer comes before every other."""
    obstacle: str | None
    """This says why the layer must stay as it is. Without one, it is a plain Conv2d or Linear."""
    forms: tuple[Form, ...] = ()
    """There is a form for each call, but none for a transposed convolution or a product of activations."""

    @property
    def form(self) -> Form:
        return self.forms[0]

    @property
    def is_excluded(self) -> bool:
        return self.obstacle == "excluded"

    @property
    def weight_key(self) -> str:
        """This is the key of a dense layer's weight in its graph."""
        return self.nodes[0].tensors["weight"]

    @property
    def ends(self) -> tuple[str, str]:
        """These are the values that it reads and writes, the first time that it runs."""
        return self.nodes[0].inputs[0], self.nodes[0].output

    @property
    def widths(self) -> tuple[int, int]:
        """These are its input and output channels."""
        return self.form.in_channels, self.form.out_channels

    def option(
        self, name: str, rank: int | None, splits: int = 1, widths: tuple[int, int] | None = None
    ) -> "Option":
        """Describe the layer in another form, or with other widths."""
        calls = [
            stages(form.narrowed(*widths) if widths else form, name, rank or 0, splits) for form in self.forms
        ]
        macs = sum(form.macs for call in calls for form in call)
        weights = sum(form.weights for form in calls[0])
        return Option(name, rank, macs, weights, splits, dtype=calls[0][0].dtype, widths=widths)


@dataclass(frozen=True)
class Option:
    """An option is one thing that a layer could become."""

    form: str
    rank: int | None
    macs: int
    weights: int
    splits: int = 1
    """Only the form `basis` has splits, and its `rank` is the basis size."""
    basis: str | None = None
    """Layers that name the same basis share it."""
    dtype: DType = FLOAT32
    """This is the type of the weights."""
    changed: bool = True
    widths: tuple[int, int] | None = None
    """Pruning leaves the layer these input and output channels."""

    @property
    def bytes(self) -> int:
        return self.dtype.nbytes(self.weights)

    @classmethod
    def dense(cls, layer: Layer) -> "Option":
        """Describe the layer as it is."""
        dtype = layer.form.dtype if layer.forms else FLOAT32
        return cls("dense", None, layer.macs, layer.weights, dtype=dtype, changed=False)


Choices = Mapping[str, Option]
"""Choices go by the layers' names. A layer that is missing stays as it is."""

Cost = Callable[[Layer, Option], float]


@dataclass(frozen=True)
class Budget:
    """Keep the sum of `cost` over the layers, plus `fixed`, within `share` of what it is now."""

    name: str
    """The name is the one that the user gave, such as `flops`."""
    cost: Cost
    share: float
    fixed: float = 0.0
    """This is the cost of everything but the layers, such as the time of pooling."""

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            hint = f", such as {self.share / 100:g} for {self.share:g}%" if 1 < self.share <= 100 else ""
            raise EdgepackError(
                f"--{self.name} is {self.share:g}; give the share that remains, above 0 and at most 1{hint}"
            )

    def original(self, layers: Iterable[Layer]) -> float:
        return self.fixed + sum(self.cost(layer, Option.dense(layer)) for layer in layers)

    def limit(self, layers: Iterable[Layer]) -> float:
        """Return what the layers may cost together."""
        return self.share * self.original(layers) - self.fixed

    def share_of(self, cost: float, layers: Iterable[Layer]) -> float:
        """Return the share that is enough for layers of this cost, rounded up."""
        return ceil((cost + self.fixed) / self.original(layers) * 1e4 + 1e-9) / 1e4


def macs(layer: Layer, option: Option) -> float:
    return option.macs


def weights(layer: Layer, option: Option) -> float:
    return option.weights


def list_layers(model: Model, exclude: str | Sequence[str] = ()) -> list[Layer]:
    """List every layer that has MACs, in the order of execution."""
    graph, modules = model.graph, dict(model.module.named_modules())
    by_name: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node_macs(graph, node):
            by_name.setdefault(node.layer, []).append(node)
    excluded = _matching([exclude] if isinstance(exclude, str) else exclude, list(by_name))
    uses = {(node.layer, key) for node in graph.nodes for key in node.tensors.values()}
    users = Counter(key for _, key in uses)
    paths = Counter(id(part) for _, part in model.module.named_modules(remove_duplicate=False))

    layers: list[Layer] = []
    counted: set[str] = set()
    for name, nodes in by_name.items():
        module = modules.get(name)
        keys = {
            key
            for node in nodes
            for role, key in node.tensors.items()
            if not role.endswith(("bias", "scale"))
        }
        obstacle = "excluded" if name in excluded else _obstacle(module, nodes)
        if not obstacle and (paths[id(module)] > 1 or any(users[key] > 1 for key in keys)):
            obstacle = "shares its weight with another layer"
        layers.append(
            Layer(
                name,
                tuple(nodes),
                sum(node_macs(graph, node) for node in nodes),
                sum(graph.tensors[key].numel() for key in keys - counted),
                not layers,
                obstacle,
                tuple(form_of(graph, node) for node in nodes if kind_of(node.op, node.attrs)),
            )
        )
        counted |= keys
    if not layers:
        raise EdgepackError(
            f"{model.name} has no convolution or dense layer, so there is nothing to compress"
        )
    return layers


def excluded_names(layers: Iterable[Layer]) -> list[str]:
    return [layer.name for layer in layers if layer.is_excluded]


def _obstacle(module: nn.Module | None, nodes: list[Node]) -> str | None:
    if nodes[0].op.startswith(("lowrank", "basis", "binary")):
        return "already compressed"
    if module is None:
        return "a function call, not a Conv2d or Linear module"
    kind = nn.Conv2d if isinstance(module, nn.Conv2d) else nn.Linear
    overridden = any(
        getattr(type(module), method, None) is not getattr(kind, method, None)
        for method in ("forward", "_conv_forward")
    )
    if not isinstance(module, kind) or overridden:
        return f"a {type(module).__name__}, not a plain Conv2d or Linear"
    if module._forward_hooks or module._forward_pre_hooks:
        return "has forward hooks"
    return None


def _matching(patterns: Sequence[str], names: list[str]) -> set[str]:
    """Find the layers that match a pattern, which is a layer, a block that holds layers, or a glob."""
    found: set[str] = set()
    for pattern in patterns:
        hits = {n for n in names if n == pattern or n.startswith(f"{pattern}.") or fnmatchcase(n, pattern)}
        if not hits:
            raise EdgepackError(
                f"--exclude {pattern!r} matches no convolution or dense layer; "
                f"`edgepack inspect` lists them, from {names[0]!r} to {names[-1]!r}"
            )
        found |= hits
    return found
