"""Make a model in int8 at any limit on its layers' errors, and find the limit that keeps its accuracy."""

from dataclasses import dataclass
from math import inf, sqrt

from edgepack.formats.accuracy import MEASURES
from edgepack.graph.distributions import is_expectation
from edgepack.graph.graph import Graph
from edgepack.graph.integer.form import layer_precisions, with_real_weights
from edgepack.graph.integer.quantising import can_quantise
from edgepack.graph.subpixel import can_be_ordinary, without_transposed
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import rebuilt
from edgepack.methods.int8.float_layers import time_shares, within
from edgepack.methods.int8.options import Int8Options
from edgepack.methods.int8.quantiser import Choice, Draft, Quantiser
from edgepack.methods.layers import Layer
from edgepack.models.model import Model
from edgepack.models.preprocessing import is_untrained
from edgepack.tasks.boxes import NothingFound
from edgepack.tasks.metric import OwnMetric
from edgepack.training.devices import from_first_process
from edgepack.training.evaluation import Evaluator
from edgepack.util.dtype import INT8
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, step

_MARGIN = 2.0
"""Synthesised inputs give the right means and variances, but lower peaks than real ones."""
_RUNS_SHARE = 0.04
"""For their speed, a layer's runs may add this share of the squared error that it may leave."""
_TOLERATED = 0.7
"""The default accepts an estimated loss of this share of what `optimize` may lose by default."""
_CHECKED, _CHECKED_VALUES, _FEWEST_CHECKED = 256, 40_000_000, 16
_RAISES, _STEP = 4, 2**0.5


@dataclass(frozen=True)
class Precision:
    """This says which layers are in int8, when each may leave a relative error of `limit`."""

    limit: float
    draft: Draft
    spared: dict[str, float]
    """Each layer that stays float32 would have left this squared error."""

    @property
    def error(self) -> float:
        """This is the estimated squared error of the whole network."""
        return sum(self.draft.layer_errors.values())


def _obstacle(graph: Graph, layer: Layer) -> str | None:
    if layer.is_excluded:
        return "excluded"
    if any(is_expectation(graph, node) for node in layer.nodes):
        return "a distribution's expectation"
    if all(can_quantise(node) or can_be_ordinary(node) for node in layer.nodes):
        return None
    kinds = {
        "binary_conv2d": "binary already",
        "conv_transpose2d": "transposed, by two strides",
        "matmul": "has no weight",
    }
    return kinds.get(layer.nodes[0].op, f"a {layer.nodes[0].op}")


class Precisions:
    def __init__(self, context: Context, options: Int8Options) -> None:
        self.context, self.options, model = context, options, context.model
        self.obstacles = {
            layer.name: why for layer in context.layers if (why := _obstacle(model.graph, layer))
        }
        self.shares = time_shares([layer for layer in context.layers if layer.name not in self.obstacles])
        if not self.shares:
            why = "; ".join(dict.fromkeys(self.obstacles.values()))
            raise EdgepackError(
                f"{model.name} has no layer to quantise ({why}); leave some convolution or dense layer in"
            )
        # The answers of random weights mean nothing, so such a model gets the fastest form.
        unchecked = inf if options.plain or is_untrained(model) else None
        given = context.arrived
        self.was_int8 = bool(given and set(layer_precisions(given.graph).values()) == {INT8.name})
        """If true, the model arrived all in int8. With layers in float32 it would be slower than it was."""
        usual = inf if self.was_int8 else context.task.layer_error
        self.first_limit = options.layer_error or unchecked or usual
        self._checks = bool(context.data) and not (options.layer_error or unchecked)
        graph = without_transposed(with_real_weights(model.graph), self.obstacles)
        inputs = context.examples.for_ranges(options.samples, options.plain, graph)
        margin = _MARGIN if context.examples.synthesises(options.plain) else 1
        self._quantiser = Quantiser(graph, context.task, inputs, options.plain, margin)

    def planned(self, choice: Choice) -> Precision:
        return Precision(
            self.first_limit, self._quantiser.draft(choice, _RUNS_SHARE * self.first_limit**2), {}
        )

    def at(self, limit: float) -> Precision:
        with step("Choosing ranges and precisions"):
            return Precision(limit, *within(self._quantiser, self.shares, limit**2, _RUNS_SHARE * limit**2))

    def raised(self, precision: Precision, share: float) -> Precision:
        """Find the next precision that leaves at most this share of the error. It may have no int8 layer."""
        own = precision.draft.layer_errors.values()
        found = precision
        limit = min(precision.limit, sqrt(max(own, default=0.0)))
        while found.draft.choice.integer and found.error > share * precision.error > 0:
            limit /= _STEP
            found = self.at(limit)
        return found

    def lowered(self, precision: Precision, factor: float) -> Precision | None:
        """Find another precision with the most in int8 that leaves at most this many times the error."""
        found = precision
        while found.spared or found.draft.choice.float_activations:
            if (lower := self.at(found.limit * _STEP)).error > factor * precision.error:
                break
            found = lower
        return None if found.draft.choice == precision.draft.choice else found

    def model(self, precision: Precision) -> Model:
        model = self.context.model
        if not precision.draft.choice.integer:
            return model
        # Machines may round differently, and all have to train the same network.
        graph = from_first_process(self._quantiser.build(precision.draft))
        return rebuilt(model, graph)

    def default(self) -> tuple[Precision, Model]:
        """Start from the first limit, and raise the precision until the task's estimated loss is small.

        The estimate uses no labels, since on a few hundred examples they are noisier than the loss.
        """
        precision, evaluator = self.at(self.first_limit), self._evaluator()
        for _ in range(_RAISES):
            model = self.model(precision)
            if not (evaluator and precision.draft.choice.integer):
                return precision, model
            found = evaluator(model.module, "Checking its answers")
            lost = from_first_process(
                found.small_loss - (evaluator.baseline.small_loss if self.context.arrived else 0)
            )
            measure = MEASURES[evaluator.task.measure]
            if lost <= (allowed := _TOLERATED * measure.default_drop):
                return precision, model
            loss = f"would lose about {lost:.2f} {measure.unit} of {measure.title}"
            if self.was_int8:
                raise EdgepackError(
                    f"{model.name} is all in int8 already, and rounding it again {loss}; "
                    "use it as it is, or give --layer-error 1 to accept that"
                )
            note(f"That {loss}; raising the precision")
            higher = self.raised(precision, min(max(0.7 * allowed / lost, 0.15), 0.6))
            if not higher.draft.choice.integer:
                return precision, model
            precision = higher
        return precision, self.model(precision)

    def _evaluator(self) -> Evaluator | None:
        """Make the evaluator, unless no answers can be judged, or training will change them."""
        context = self.context
        task = context.task.task if isinstance(context.task, OwnMetric) else context.task
        if not self._checks or context.recipe.epochs or task.measure == "closeness":
            return None
        samples = context.examples.exposed.unlabelled()
        if len(samples) < _FEWEST_CHECKED:
            return None
        count = min(max(_CHECKED_VALUES // samples.example()[0].numel(), 3 * _FEWEST_CHECKED), _CHECKED)
        evaluator = context.evaluator(samples.select(slice(-count, None)), task)
        try:
            _ = evaluator.baseline.estimate
        except NothingFound as error:
            note(f"warning: {error}.")
            return None
        return evaluator.counted_from(context.arrived.module) if context.arrived else evaluator
