"""The latency model: a network's time on a board, kernel by kernel, without compiling or running it.

Each kernel states the work that its schedule does, and `hardware.cost` prices that.
"""

from functools import cache, cached_property

from edgepack.compiler.convolutions import blank_kernel
from edgepack.compiler.lowering import lower
from edgepack.compiler.steps import Network
from edgepack.compiler.tuning import Tuning
from edgepack.formats.calibration import cost_model
from edgepack.graph.forms import Form, form_of, stages
from edgepack.graph.graph import Graph, Node
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core, Pair
from edgepack.hardware.cost import CostModel
from edgepack.hardware.profile import Profile
from edgepack.kernels.codegen.activations import Activation
from edgepack.util.dtype import FLOAT32, DType
from edgepack.util.files import StrPath


def weight_bytes(network: Network) -> float:
    return sum(step.kernel.work.weight_bytes for step in network.steps)


class LatencyModel(CostModel):
    @classmethod
    def load(cls, board: StrPath | Profile, threads: int | None = None) -> "LatencyModel":
        """Load the model for this many threads, by default all, with the project's calibration if any."""
        costs = cost_model(load_profile(board), threads)
        return cls(costs.profile, costs.threads, costs.scales, costs.source, costs.error)

    @cached_property
    def core(self) -> Core:
        return Core.priced_by(CostModel(self.profile, self.threads, self.scales))

    def network_ms(self, network: Network) -> list[float]:
        """Return the time of each kernel call."""
        return self.ms([step.kernel.work for step in network.steps], weight_bytes(network))

    def lower(self, graph: Graph, tuned: bool = True) -> Network:
        """Lower the graph as a build for this many threads does."""
        return lower(graph, self.core, Tuning.load(self.core) if tuned else Tuning(self.core, {}))

    def total_ms(self, graph: Graph) -> float:
        return sum(self.network_ms(self.lower(graph)))


class LayerTimes:
    """This prices a network's layers, as they are and in each compressed form, for a search.

    With a `dtype`, they are priced as if they were quantised to it.
    """

    def __init__(self, model: LatencyModel, graph: Graph, dtype: DType = FLOAT32) -> None:
        self._model, self._graph, self._dtype = model, graph, dtype
        self._tuning = Tuning.load(model.core)
        self.total_ms, self._own = 0.0, {}
        self._network_bytes: float = sum(dtype.nbytes(each.numel()) for each in graph.tensors.values())
        self._price = cache(self._priced)
        if dtype == FLOAT32:
            network = model.lower(graph)
            times = model.network_ms(network)
            self.total_ms, self._network_bytes = sum(times), weight_bytes(network)
            # Layers that have a call to themselves; the halves of a fused pair are each priced alone.
            self._own = {
                step.nodes[0].output: (step.chain.convs[-1], ms)
                for step, ms in zip(network.steps, times, strict=True)
                if step.chain and step.macs == step.nodes[0].attrs.get("macs")
            }

    def _priced(self, form: Form, residual: bool, activation: Activation | None) -> float:
        kernel = blank_kernel(form, self._tuning, self._dtype, residual, activation)
        return self._model.ms([kernel.work], self._network_bytes)[0]

    def ms(
        self, node: Node, form: str = "dense", rank: int = 0, splits: int = 1, widths: Pair | None = None
    ) -> float:
        """Return the time of a `conv2d` or `linear` node, dense or in a form that a plan may give it.

        `widths` are the input and output channels that pruning leaves it.
        """
        last, ms = self._own.get(node.output, (None, 0.0))
        if form == "dense" and last and not widths:
            return ms
        dense = form_of(self._graph, node)
        *leading, final = stages(dense.narrowed(*widths) if widths else dense, form, rank, splits)
        ending = bool(last and last.residual), last.activation if last else None
        return sum(self._price(each, False, None) for each in leading) + self._price(final, *ending)
