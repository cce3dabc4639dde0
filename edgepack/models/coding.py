"""Keep a module's coded streams beside its decoded weights, for its file and for its program."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

from torch import Tensor, nn

from edgepack.graph.graph import Graph
from edgepack.graph.packed import Packed, content_of

DCT, DCT_INT8 = "dct", "dct-int8"
_CODING = "_edgepack_coding"


@dataclass(frozen=True)
class Coded:
    """A coded tensor is the name of its encoding, and the arrays that its decoder reads."""

    encoding: str
    streams: list[Tensor]


def _digest(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {content_of(tensor.contiguous().numpy())}"


def remember_coding(module: nn.Module, tensors: Iterable[tuple[Tensor, Coded]]) -> None:
    """Let the module carry these streams, to stand for any tensor that still has their values."""
    vars(module)[_CODING] = {_digest(tensor): (coded.encoding, coded.streams) for tensor, coded in tensors}


def remembered_count(module: nn.Module) -> int:
    return len(vars(module).get(_CODING, ()))


def remembered_coding(module: nn.Module, graph: Graph) -> dict[str, Coded]:
    """Return the remembered streams, by key, of those tensors of the graph that have not changed since."""
    known = vars(module).get(_CODING)
    found = {key: known.get(_digest(tensor)) for key, tensor in graph.tensors.items()} if known else {}
    return {key: Coded(*stored) for key, stored in found.items() if stored}


def with_packing(graph: Graph, module: nn.Module) -> Graph:
    """Return the module's graph, with a record of which of its tensors are DCT-packed."""
    packed = {
        content_of(tensor.contiguous().numpy()): cache(partial(Packed.read, coded.streams, tensor.shape))
        for key, coded in remembered_coding(module, graph).items()
        if coded.encoding in (DCT, DCT_INT8) and (tensor := graph.tensors[key]).ndim
    }
    return replace(graph, packed=packed) if packed else graph
