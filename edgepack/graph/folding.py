"""Letting each layer take over the scales and shifts that follow it."""

from dataclasses import replace

import torch

from edgepack.graph.affine import following_affine
from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.names import Names
from edgepack.graph.vocabulary import Trait, having
from edgepack.util.dtype import FLOAT32, INT8, INT16


def with_norms_before_concatenations(graph: Graph) -> Graph:
    """Turn a batch norm on layers' joined outputs into one on each, which the layer can then take over.

    An activation after it moves likewise.
    """
    result, replaced = graph.copy(), dict[str, list[Node]]()
    for join in graph.nodes:
        norm = graph.sole_consumer(join.output, "batch_norm") if join.op == "concat" else None
        makers = [graph.sole_consumer(name) and graph.producers.get(name) for name in join.inputs]
        if (
            not norm
            or join.attrs["axis"] != 1
            or not all(x and kind_of(x.op, x.attrs) and not x.integer for x in makers)
        ):
            continue
        after = graph.sole_consumer(norm.output, *having(Trait.POINTWISE))
        nodes, ends, start = list[Node](), [], 0
        for index, name in enumerate(join.inputs):
            width, keys = graph.shapes[name][1], {role: f"{key}_{name}" for role, key in norm.tensors.items()}
            result.tensors.update(
                {keys[r]: graph.tensors[k][start : start + width] for r, k in norm.tensors.items()}
            )
            nodes.append(replace(norm, inputs=(name,), output=f"{norm.output}_part{index}", tensors=keys))
            if after:
                nodes.append(replace(after, inputs=(nodes[-1].output,), output=f"{after.output}_part{index}"))
            result.shapes.update({each.output: graph.shapes[name] for each in nodes[-1 - bool(after) :]})
            ends.append(nodes[-1].output)
            start += width
        replaced |= {each.output: [] for each in (norm, after) if each}
        replaced[join.output] = [*nodes, replace(join, inputs=tuple(ends), output=(after or norm).output)]
    if not replaced:
        return graph
    return replace(result, nodes=[each for n in graph.nodes for each in replaced.get(n.output, [n])]).live()


def fold_into_layers(graph: Graph) -> Graph:
    """Return the graph with batch norms and the like folded into the float32 or int8 layers before them."""
    graph = with_norms_before_concatenations(graph)
    result, keys, replaced = graph.copy(), Names(set(graph.tensors)), dict[str, Node | None]()
    for node in graph.nodes:
        if not kind_of(node.op, node.attrs):
            continue
        form = form_of(graph, node)
        role, axis = form.factors[-1].role, 1 if form.on_images or len(graph.shapes[node.output]) == 2 else -1
        taken, affine = following_affine(graph, node, axis)
        old = {each: graph.tensors[key].detach() for each, key in node.tensors.items()}
        weight, dtype = old[role], graph.tensor_dtype(node.tensors[role])
        scale, shift = map(torch.from_numpy, affine)
        by_filter = scale.reshape(-1, *[1] * (weight.ndim - 1))
        if not taken or dtype not in (FLOAT32, INT8, INT16):
            continue
        if dtype == FLOAT32:
            new = {role: (weight * by_filter).float()}
        elif dtype == INT8 and ((weight == -128) & (by_filter < 0)).any():
            continue
        else:
            steps = old[f"{role}_scale"] * scale.abs()
            new = {role: torch.where(by_filter < 0, -weight, weight), f"{role}_scale": steps.float()}
        new["bias"] = (old.get("bias", 0) * scale + shift).float()
        own = {each: keys.new(f"{node.layer}.{each}") for each in new}
        result.tensors.update({own[each]: tensor for each, tensor in new.items()})
        replaced |= dict.fromkeys(each.output for each in taken)
        replaced[node.output] = replace(node, output=taken[-1].output, tensors=node.tensors | own)
    nodes = (replaced.get(node.output, node) for node in graph.nodes)
    return replace(result, nodes=[node for node in nodes if node]).live()
