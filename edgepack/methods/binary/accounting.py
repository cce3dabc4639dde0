"""Count a binary network's size as the paper counts it, beside the bytes that it really stores."""

from dataclasses import dataclass

from edgepack.graph.counts import layer_counts, node_macs, total_macs
from edgepack.graph.graph import Graph
from edgepack.util.dtype import FLOAT32


@dataclass(frozen=True)
class Accounts:
    filters: int
    """Only the binary layers' filters count."""
    flops: int
    """These are the real MACs plus the binary ones / 64. The 64 is a convention, and no measure of speed."""
    memory_bits: int
    """Each real parameter takes 32 bits, and each binary weight one."""
    stored_bytes: int
    """These include the scales and the batch norms' statistics, which the paper leaves out."""


def accounts(graph: Graph) -> Accounts:
    binary = [node for node in graph.nodes if node.op == "binary_conv2d"]
    weights = [graph.tensors[key] for key in {node.tensors["weight"] for node in binary}]
    binary_macs, bits = sum(node_macs(graph, node) for node in binary), sum(w.numel() for w in weights)
    counts = layer_counts(graph)
    return Accounts(
        sum(map(len, weights)),
        total_macs(graph) - binary_macs + round(binary_macs / 64),
        FLOAT32.bits * (sum(count.parameters for count in counts) - bits) + bits,
        sum(count.weight_bytes for count in counts),
    )
