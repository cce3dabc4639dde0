"""Give a model other classes: some of its own, or a new head for new ones."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from math import prod

import torch

from edgepack.formats.head import Field, Head
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.names import Names
from edgepack.graph.taking import Part, taken
from edgepack.graph.vocabulary import Trait, having
from edgepack.models.heads import find_head
from edgepack.models.model import Model
from edgepack.models.rebuild import with_graph
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import abridged


def with_kept_classes(model: Model, wanted: Sequence[str | int]) -> Model:
    """Return the model with only these classes, by name or number, in this order. Other filters are cut.

    A detector's scores stay as they were, and it keeps its background.
    """
    graph, head = model.graph, _head_of(model)
    assert head.scores
    names = head.labels or tuple(map(str, range(head.classes)))
    chosen = [_number_of(str(each).strip(), names, model.name) for each in wanted]
    kept = list(dict.fromkeys([*range(head.first_class), *chosen]))
    if len(kept) < head.first_class + 1 + (head.task != "detect"):
        raise EdgepackError(
            f"--keep-classes leaves {model.name} nothing to choose between; name two classes or more, "
            "or for a detector one"
        )
    steps = model.preprocessing or Preprocessing()
    steps = steps.model_copy(update={"classes": tuple(names[number] for number in kept)})
    if kept == list(range(head.classes)):
        return replace(model, preprocessing=steps)
    output = graph.outputs[head.scores.output]
    shape, stride = graph.shapes[output], head.scores.part_stride
    axis = next(at for at, size in enumerate(shape) if size > 1 and prod(shape[at + 1 :]) == stride)
    first = head.scores.start // stride
    places = (*range(first), *(first + n for n in kept), *range(first + head.classes, shape[axis]))
    if head.task == "detect" and head.activation == "softmax":
        graph = _ending_in_softmax(graph, output, axis)
    graph = taken(graph, output, Part(axis, places), renormalise=head.task != "detect")
    return with_graph(replace(model, preprocessing=steps), graph)


def _head_of(model: Model) -> Head:
    """Return the model's head. Asking to keep classes implies that a plain row of outputs is their scores."""
    steps, shape = model.preprocessing or Preprocessing(), model.graph.shapes[model.graph.outputs[0]]
    head = find_head(model)
    if head is None and steps.task in (None, "classify") and len(shape) > 1 and shape[1] == prod(shape[1:]):
        if len(steps.classes or ()) not in (0, shape[1]):
            raise EdgepackError(
                f"{len(steps.classes or ())} classes are named, and {model.name} has {shape[1]} outputs; "
                "mend --classes"
            )
        head = Head("classify", 1, shape[1], steps.classes or (), Field(0, 0, shape[1], 1))
    if head is None:
        raise EdgepackError(
            f"--keep-classes needs to know where the class scores of {model.name} are; state its --task"
        )
    if not head.scores or head.index or head.activation == "threshold" or head.classes < len(head.labels):
        raise EdgepackError(
            f"{model.name} gives no score for each class, so --keep-classes has none to remove; "
            "end it before it chooses among them, with --outputs"
        )
    return head


def _number_of(wanted: str, names: Sequence[str], model: str) -> int:
    for same in (str, lambda name: re.sub(r"[\s_]+", " ", name).casefold()):
        if found := [number for number, name in enumerate(names) if same(name) == same(wanted)]:
            return found[0]
    are_numbers = all(map(str.isdecimal, names))
    if wanted.isdecimal() and int(wanted) < len(names) and not are_numbers:
        return int(wanted)
    near = get_close_matches(wanted, names) or abridged(names, 10)
    remedy = ", or name its classes with --classes" if are_numbers else ""
    raise EdgepackError(
        f"--keep-classes has {wanted!r}, which is no class of {model}; choose among {', '.join(near)}{remedy}"
    )


def _ending_in_softmax(graph: Graph, output: str, axis: int) -> Graph:
    """Append a softmax, since the runtime's own would share the dropped classes' scores among the others."""
    logits = Names(set(graph.shapes)).new(output)
    nodes = [node.renamed(output, logits) for node in graph.nodes]
    nodes.append(Node("softmax", "output", (logits,), output, {"axis": axis}))
    return replace(graph, nodes=nodes, shapes=graph.shapes | {logits: graph.shapes[output]})


def with_new_head(model: Model, count: int, seed: int) -> Model:
    """Return the model with a random linear layer in place of its classifier.

    It gives `count` logits, and reads the pooled input of the old layer, or all of an embedding.
    """
    graph = model.graph.copy()
    output, values = graph.outputs[0], Names(set(graph.shapes))
    old = _classifier(graph, is_named=bool(model.preprocessing and model.preprocessing.classes))
    layer = old.layer if old else Names({node.layer for node in graph.nodes}).new("classifier")
    spare = values.new(output)
    nodes, graph.shapes[spare] = [node.renamed(output, spare) for node in graph.nodes], graph.shapes[output]
    features = old.inputs[0] if old else spare
    shape = graph.shapes[features]
    if len(shape) > 2:
        axis = len(shape) - 1 if old and not form_of(graph, old).on_images else 1
        attrs = {"axes": [at for at in range(1, len(shape)) if at != axis], "keepdim": False}
        nodes.append(Node("mean", f"{layer}_pool", (features,), values.new("pooled"), attrs))
        features, shape = nodes[-1].output, (shape[0], shape[axis])
    graph.shapes.update({features: shape, output: (shape[0], count)})
    keys = Names({key for node in graph.nodes if node is not old for key in node.tensors.values()})
    tensors = {role: keys.new(f"{layer}.{role}") for role in ("weight", "bias")}
    weight = (
        torch.randn(count, shape[1], generator=torch.Generator().manual_seed(seed)) / (3 * shape[1]) ** 0.5
    )
    graph.tensors.update({tensors["weight"]: weight, tensors["bias"]: torch.zeros(count)})
    nodes.append(Node("linear", layer, (features,), output, {}, tensors))
    return with_graph(model, replace(graph, nodes=nodes).live())


def _classifier(graph: Graph, is_named: bool) -> Node | None:
    """Return the layer that makes the first output's scores. Unnamed outputs of a ReLU are an embedding."""
    node, count = graph.producers.get(graph.outputs[0]), prod(graph.shapes[graph.outputs[0]][1:])
    batched = graph.dependents(graph.inputs)
    while node and not kind_of(node.op, node.attrs):
        if node.op in having(Trait.RECTIFIES) and not is_named:
            return None
        node = graph.producers.get(next(name for name in node.inputs if name in batched))
    return node if node and form_of(graph, node).out_channels == count else None
