"""From a graph to the list of kernel calls that computes it."""

from edgepack.compiler.binary import check_widths, lower_binary
from edgepack.compiler.convolutions import Convolutions
from edgepack.compiler.decoding import in_place, lower_decoder
from edgepack.compiler.formulas import with_decoders
from edgepack.compiler.gating import lower_gating
from edgepack.compiler.integers import lower_integer
from edgepack.compiler.operators import Operators
from edgepack.compiler.products import Products
from edgepack.compiler.relax import RelaxFunction, Var
from edgepack.compiler.rewrite import simplify
from edgepack.compiler.rows import lower_rows
from edgepack.compiler.scaling import lower_scaling
from edgepack.compiler.shrinking import lower_shrinking
from edgepack.compiler.steps import Network
from edgepack.compiler.tuning import Tuning
from edgepack.compiler.values import Values
from edgepack.compiler.wide_weights import without_wide_weights
from edgepack.graph.forms import kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.form import integer_form, with_real_weights
from edgepack.graph.shrinking import shrinking_of
from edgepack.graph.stored import is_halved
from edgepack.hardware.core import Core


def lower(original: Graph, core: Core, tuning: Tuning) -> Network:
    """Return the graph's kernel calls. Nothing is compiled or packed yet."""
    stored = integer_form(without_wide_weights(original))
    graph = with_decoders(simplify(with_real_weights(stored)))
    halved = {node.output for node in stored.nodes if is_halved(stored, node)}
    check_widths(graph)
    function = RelaxFunction(core)
    values = Values(graph, core, function)

    def lower_node(node: Node) -> None:
        if node.op == "binary_conv2d":
            lower_binary(values, node, lower_node)
        elif kind_of(node.op, node.attrs):
            convolutions.lower(node)
        elif node.op == "decode":
            lower_decoder(values, node)
        elif node.integer:
            lower_integer(values, node)
        elif node.op == "matmul" and products.lower(node):
            return
        elif not (lower_scaling(values, node) or lower_gating(values, node) or lower_rows(values, node)):
            operators.lower(node)

    convolutions, operators = Convolutions(values, tuning, lower_node, halved), Operators(values)
    products = Products(values, lower_node)

    def output(name: str) -> Var:
        var = values.plain(name)
        # An output lies in the arena, so a constant one is copied there. And every program makes a call.
        if function.is_constant(var) or function.is_empty:
            return function.copy(Node("copy", "output", (name,), name), var)
        return var

    def body() -> tuple[list[Var], list[Var]]:
        for name in graph.inputs:
            values.define(name, "plain", function.input(graph.shapes[name] or (1,), graph.dtype(name)))
        if shrinking := shrinking_of(graph):
            lower_shrinking(values, shrinking)
        for node in graph.nodes:
            if not (values.is_done(node.output) or node.output in products.waiting):
                lower_node(node)
        return [values.plain(name) for name in graph.inputs], [output(name) for name in graph.outputs]

    steps, inputs, outputs = function.build(body)
    network = Network(
        steps,
        [
            (buffer, graph.shapes[name], graph.dtype(name))
            for buffer, name in zip(inputs, graph.inputs, strict=True)
        ],
        [
            (buffer, graph.shapes[name], graph.dtype(name))
            for buffer, name in zip(outputs, graph.outputs, strict=True)
        ],
    )
    return in_place(network)
