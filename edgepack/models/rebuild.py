"""Rebuild a graph as an ordinary, trainable module.

Convolutions, linear layers, batch norms, PReLUs, dropouts and the layers of `edgepack.nn` become real
submodules under their original names. `forward` looks them up by name, so they can be replaced.

A quantised graph runs as its integer form, and is exported as the graph itself. Its layers of int8 or float16
weights are fixed, and have no parameters.

A graph's shapes are those of one batch size. For k times that batch, every value is kept as k of the graph's
values, joined along axis 0. Most operators leave that axis alone and run once; the others run k times.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.integer.form import integer_form
from edgepack.graph.names import Names
from edgepack.graph.ops import run_operator
from edgepack.graph.stored import describe, stored_roles
from edgepack.graph.vocabulary import Trait, having
from edgepack.importers.capture import LAYER_ANNOTATION, PORTS
from edgepack.models.coding import remember_coding, remembered_coding, with_packing
from edgepack.models.latents import latent_weights, restore
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError

_MODULES = having(Trait.MODULE)


class Scope(nn.Module):
    """A scope is a container of the original module tree. Numbered children are indexed as `layer1[0]`."""

    def __getitem__(self, index: int | str) -> nn.Module:
        if isinstance(index, int) and index < 0:
            index += 1 + max(int(name) for name in self._modules if name.isdecimal())
        return self.get_submodule(str(index))

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()


class StoredLayer(nn.Module):
    """This layer's weights are stored in fewer bits. Called on its own, it computes in float32."""

    def __init__(self, node: Node, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.description = describe(node)
        for role, tensor in tensors.items():
            self.register_buffer(role, tensor, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.edgepack.stored_layer(x, list(self._buffers.values()), self.description)


@dataclass(frozen=True)
class _Step:
    node: Node
    path: str | None
    """This is the dotted path of the node's submodule, or of a constant's tensor."""
    border: list[int] | None
    """This is zero padding that the submodule cannot express, as `F.pad` takes it."""
    crosses_batch: bool
    last_uses: set[str]


class RebuiltModule(Scope):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        integer = integer_form(graph)
        self._inputs, self._outputs, self._shapes = graph.inputs, graph.outputs, graph.shapes | integer.shapes
        self._batched = graph.dependents(graph.inputs) | integer.dependents(graph.inputs)
        vars(self)[PORTS] = graph.inputs, graph.outputs
        self.takes_any_size = not any(_fixes_size(graph, node) for node in graph.nodes)
        tree = _Tree(self, graph)

        def step(graph: Graph, node: Node) -> _Step:
            crosses = node.output in self._batched and crosses_batch(graph, node, self._batched)
            is_module = kind_of(node.op, node.attrs) and not stored_roles(graph, node)
            border = form_of(graph, node).split_padding()[1] if is_module else None
            path = None if node.integer or node.qparams else tree.place(node)
            return _Step(node, path, border, crosses, graph.last_read_by(node))

        self._steps = [step(graph, node) for node in graph.nodes]
        keys = {id(tensor): key for (key, _), tensor in tree.tensors.items()}
        self._paths = {keys[id(each)]: path for path, each in self.named_parameters() if id(each) in keys}
        self._integer_steps = None if integer is graph else [step(integer, node) for node in integer.nodes]
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        batches = self._count_batches(inputs)
        values = dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps if torch.compiler.is_exporting() else self._integer_steps or self._steps:
            node = step.node
            operands = [values[name] for name in node.inputs]
            shape = self._shapes[node.output]
            if batches == 1 or node.output not in self._batched:
                values[node.output] = self._run(step, operands, shape)
            elif step.crosses_batch or (shape[0] * batches).denominator != 1:
                values[node.output] = self._run_each(step, operands, batches)
            else:
                values[node.output] = self._run(step, operands, (int(shape[0] * batches), *shape[1:]))
            for name in step.last_uses:
                del values[name]
        outputs = tuple(values[name] for name in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _count_batches(self, inputs: tuple[Tensor, ...]) -> Fraction:
        expected, given = [self._shapes[name] for name in self._inputs], [tuple(x.shape) for x in inputs]
        if list(map(len, given)) == list(map(len, expected)):
            pairs = list(zip(given, expected, strict=True))
            ratios = {Fraction(a[0], b[0]) for a, b in pairs if b} or {Fraction(1)}
            fixed = slice(1, 2 if self.takes_any_size else None)
            if len(ratios) == 1 and all(a[fixed] == b[fixed] for a, b in pairs):
                return ratios.pop()
        free = "the batch size, height and width" if self.takes_any_size else "the batch size"
        raise EdgepackError(
            f"this model was saved for inputs of shape {[list(s) for s in expected]}, not "
            f"{[list(s) for s in given]}; only {free} may differ. For another size, open it with --shape."
        )

    def _run(self, step: _Step, operands: list[Tensor], shape: Shape) -> Tensor:
        node = step.node
        if node.integer:
            return node.integer(*(x.detach() for x in operands))
        if step.path is not None:
            owner, _, name = step.path.rpartition(".")
            part = getattr(self.get_submodule(owner), name)
            if node.op == "constant":
                return part
            return part(nn.functional.pad(operands[0], step.border) if step.border else operands[0])
        exporting = torch.compiler.is_exporting()
        with torch.fx.traceback.annotate({LAYER_ANNOTATION: node.layer}) if exporting else nullcontext():
            if _flattens(self._shapes, node):  # stays right when channels are pruned in front of it
                return operands[0].flatten(1)
            return run_operator(node.op, operands, node.attrs, shape)

    def _run_each(self, step: _Step, operands: list[Tensor], batches: Fraction) -> Tensor:
        node, shape = step.node, self._shapes[step.node.output]
        if batches.denominator != 1:
            size = self._shapes[self._inputs[0]][0]
            raise EdgepackError(
                f"{node.layer} works across a batch of {size}; give this model a multiple of {size} samples, "
                "or export it with a batch of 1"
            )
        count = int(batches)
        pieces = [
            x.reshape(count, *self._shapes[name]).unbind() if name in self._batched else [x] * count
            for name, x in zip(node.inputs, operands, strict=True)
        ]
        results = [self._run(step, list(batch), shape) for batch in zip(*pieces, strict=True)]
        return torch.cat(results) if shape else torch.stack(results)


def _flattens(shapes: dict[str, Shape], node: Node) -> bool:
    source = shapes[node.inputs[0]] if node.op == "reshape" else ()
    return len(source) > 1 and shapes[node.output] == (source[0], prod(source[1:]))


def _fixes_size(graph: Graph, node: Node) -> bool:
    """Return whether the node has the input's height or width written into it."""
    if _flattens(graph.shapes, node):
        return prod(graph.shapes[node.inputs[0]][2:]) > 1
    if node.op == "slice":
        return node.attrs["axis"] > 1
    if node.op == "avg_pool2d":  # A global one would leave out part of a larger map.
        return node.attrs["kernel"] == list(graph.shapes[node.inputs[0]][2:])
    return node.op in ("reshape", "expand", "gather", "suppress") or (
        node.op == "resize" and not node.attrs["scales"]
    )


def crosses_batch(graph: Graph, node: Node, batched: set[str]) -> bool:
    """Return whether the node moves, combines or broadcasts entries along axis 0."""
    output, attrs = graph.shapes[node.output], node.attrs
    if node.op in ("gather", "suppress"):
        return True
    if not output or any(not graph.shapes[name] for name in node.inputs if name in batched):
        return True
    if node.op == "matmul" and len(output) == 2:
        return node.inputs[1] in batched
    if node.op in (*having(Trait.BROADCASTS), "matmul", "expand"):
        leading = {
            name: graph.shapes[name][0] for name in node.inputs if len(graph.shapes[name]) == len(output)
        }
        return any(
            leading.get(name) != output[0] if name in batched else leading.get(name, 1) != 1
            for name in node.inputs
        )
    if kind_of(node.op, attrs):
        return len(output) == 1
    if node.op == "permute":
        return attrs["axes"][0] != 0
    if node.op == "pad":
        return attrs["before"][0] + attrs["after"][0] > 0
    if node.op in having(Trait.REDUCES):
        return 0 in attrs["axes"]
    return attrs.get("axis") == 0 or not batched.issuperset(node.inputs)


def _empty_layer(graph: Graph, node: Node) -> nn.Module:
    """Return the module for an operator that has no `Form`, without its tensors."""
    source, output = graph.shapes[node.inputs[0]], graph.shapes[node.output]
    shapes = {role: graph.tensors[key].shape for role, key in node.tensors.items()}
    options: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in node.attrs.items()}
    match node.op:
        case "conv_transpose2d":
            options |= {"kernel_size": tuple(shapes["weight"][2:]), "padding": options["padding"][:2]}
            return nn.ConvTranspose2d(source[1], output[1], **options, bias="bias" in shapes)
        case "prelu":
            return nn.PReLU(shapes["weight"][0])
        case "dropout":
            kinds = {3: nn.Dropout1d, 4: nn.Dropout2d, 5: nn.Dropout3d} if options["channelwise"] else {}
            return kinds.get(len(source), nn.Dropout)(options["p"])
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(source), nn.BatchNorm1d)
    # PyTorch exports a cumulative average, momentum=None, as 0.
    norm = kind(source[1], options["eps"], options["momentum"] or None, affine=False)
    norm.affine = "weight" in shapes
    norm.num_batches_tracked = torch.tensor(0, device="cpu")
    return norm


class _Tree:
    """This places each layer and constant under the root, and makes each tensor one Parameter or buffer."""

    def __init__(self, root: nn.Module, graph: Graph) -> None:
        self.root, self.graph = root, graph
        self.placed: dict[str, str] = {}
        self.tensors: dict[tuple[str, bool], Tensor] = {}
        self.names: dict[str, Names] = {}
        self.layers = {node.layer for node in graph.nodes if node.op in _MODULES}

    def place(self, node: Node) -> str | None:
        if node.op == "constant":
            identity = name = node.tensors["value"]
        elif node.op in _MODULES:  # a module that ran twice is one module again
            name = node.layer
            rank = len(self.graph.shapes[node.output]), self.graph.shapes[node.inputs[0]][1:2]
            identity = repr((node.layer, node.op, node.attrs, node.tensors, rank if node.attrs else None))
        else:
            return None
        if identity not in self.placed:
            part = self.tensor(name, node.attrs["trainable"]) if node.op == "constant" else self.layer(node)
            self.placed[identity] = self.attach(name, part)
        return self.placed[identity]

    def tensor(self, key: str, trainable: bool) -> Tensor:
        if (key, trainable) not in self.tensors:
            copy = self.graph.tensors[key].clone()
            copy = copy.view(torch.int16) if copy.dtype == torch.float16 else copy
            self.tensors[key, trainable] = nn.Parameter(copy) if trainable else copy
        return self.tensors[key, trainable]

    def layer(self, node: Node) -> nn.Module:
        if stored_roles(self.graph, node):
            return StoredLayer(node, {role: self.tensor(key, False) for role, key in node.tensors.items()})
        if node.op == "binary_conv2d":
            bits, scale = (self.graph.tensors[node.tensors[role]] for role in ("weight", "scale"))
            latent = nn.Parameter(torch.where(bits, 1.0, -1.0) * scale[:, None, None, None])
            tensors = {"weight": self.tensors.setdefault((repr(node.tensors), True), latent)}
        else:
            tensors = {role: self.tensor(key, "running_" not in role) for role, key in node.tensors.items()}
        if kind_of(node.op, node.attrs):
            return form_of(self.graph, node).module(tensors)
        with torch.device("meta"):  # nothing to allocate or initialise
            layer = _empty_layer(self.graph, node)
        for role, tensor in tensors.items():
            setattr(layer, role, tensor)
        return layer

    def attach(self, path: str, part: nn.Module | Tensor) -> str:
        """Attach a part at `path`, or nearby if a layer or `Module` has that name, and return its path."""
        *parents, name = (piece or "_" for piece in path.split(".", 64))
        scope, walked, carried = self.root, "", ""
        for depth, parent in enumerate(parents):
            parent = carried + parent
            # Nothing lives inside a real layer, where replacing that layer would lose it.
            inside_layer = ".".join(parents[: depth + 1]) in self.layers
            if inside_layer or (hasattr(scope, parent) and not isinstance(getattr(scope, parent), Scope)):
                carried = f"{parent}_"
                continue
            if not hasattr(scope, parent):
                scope.add_module(parent, Scope())
            scope, walked, carried = getattr(scope, parent), f"{walked}{parent}.", ""
        wanted = name = carried + name.replace(".", "_")
        while hasattr(scope, name):
            name = self.names.setdefault(walked, Names()).new(wanted)
        if isinstance(part, nn.Module | nn.Parameter):
            setattr(scope, name, part)
        else:  # A number written in the original forward() was not in its state_dict either.
            scope.register_buffer(name, part, persistent="value" not in name.split("_"))
        return walked + name


def tensor_paths(module: RebuiltModule) -> dict[str, str]:
    """Map the key of each tensor of the module's graph that became a parameter to that parameter's name."""
    return vars(module)["_paths"]


def model_from_graph(
    graph: Graph, name: str, random_weights: bool = False, preprocessing: Preprocessing | None = None
) -> Model:
    shapes = [graph.shapes[value] for value in graph.inputs]
    model = Model(RebuiltModule(graph), shapes, name, random_weights, preprocessing)
    # The graph at hand saves an export, as long as every layer got a submodule of its own name.
    steps: list[_Step] = vars(model.module)["_steps"]
    if all(step.path == step.node.layer for step in steps if step.node.op in _MODULES):
        model.graph = graph
    return model


def with_graph(model: Model, graph: Graph) -> Model:
    """Return the model with an edited graph. Layers that were left alone keep their streams and latents."""
    edited = model_from_graph(graph, model.name, model.random_weights, model.preprocessing)
    own, latents = latent_weights(edited.module), latent_weights(model.module)
    restore(edited.module, {x: w for x, w in latents.items() if x in own and own[x].shape == w.shape})
    if coded := remembered_coding(model.module, graph):
        remember_coding(edited.module, ((graph.tensors[key], stored) for key, stored in coded.items()))
        edited.graph = with_packing(edited.graph, edited.module)
    return edited
