"""Moves are the changes that a search chooses among. Every search estimates and applies them in one way.

1. **Estimate.** One pass measures the moments that the moves ask for, and each move works out from them the
   squared relative error that each of its settings leaves in the outputs. Those errors are taken to add up.
2. **Check.** One setting of each curve is tried on other examples, and the curve is scaled to match.
3. **Choose**, by `knapsack` where each layer has one move, and by `descent` where moves share layers.
4. **Apply** the chosen settings to the graph, in the order of the moves, and refit it to the original.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from edgepack.graph.graph import Graph, Shape
from edgepack.graph.resizing import resized
from edgepack.methods.core.context import Context
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.moments import AllMoments, MomentKey, collect_moments
from edgepack.methods.fitting.probing import Probe, corrections, probed_errors
from edgepack.methods.fitting.refitting import Edit, refitted
from edgepack.methods.layers import Layer, Option
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track


@dataclass(frozen=True)
class Curve:
    """These estimated errors of some of a move's settings are all wrong by about the same factor."""

    errors: Mapping[Any, float]
    probed: Hashable = None
    """The `probe` of this setting finds that factor. Without one, the estimates stand."""
    probe: Callable[[Any], Probe] | None = None


class Move(Protocol):
    """A move is one choice to be made, such as a layer's form and rank, or the width of some channels."""

    @property
    def layers(self) -> Sequence[Layer]:
        """The move can change these layers' costs."""

    @property
    def settings(self) -> Sequence[Hashable]:
        """One of these may be chosen, or else the move is left out."""

    @property
    def moments(self) -> Iterable[MomentKey]:
        """`curves` needs these moments."""

    def option(self, layer: Layer, before: Option, setting: Any) -> Option:
        """Return what one of its layers becomes, given what the earlier moves made of it."""

    def curves(self, moments: AllMoments) -> Iterator[Curve]:
        """Estimate the error of every setting. It is called once, before any `apply`."""

    def apply(self, edit: Edit, setting: Any) -> Edit:
        """Change the graph that the earlier moves left, and add the origin of each value that it alters."""


Settings = Mapping[Move, Hashable]
"""Each move that is made has a setting, in the order of the moves."""
Errors = Mapping[Move, Mapping[Hashable, float]]


def choices_of(settings: Settings) -> dict[str, Option]:
    """Work out what each layer that changes becomes."""
    choices: dict[str, Option] = {}
    for move, setting in settings.items():
        for layer in move.layers:
            choices[layer.name] = move.option(layer, choices.get(layer.name) or Option.dense(layer), setting)
    return choices


def estimate(
    context: Context, moves: Sequence[Move], inputs: Calibration | None, others: Calibration | None
) -> Errors:
    """Estimate every setting's error on `inputs`, or else from the weights, and check it on `others`."""
    graph, wanted = context.model.graph, dict.fromkeys(key for move in moves for key in move.moments)
    for layer in dict.fromkeys(layer for move in moves for layer in move.layers):
        if not all(graph.tensors[key].isfinite().all() for key in layer.nodes[0].tensors.values()):
            raise EdgepackError(f"{layer.name} has NaN or infinite weights; check the checkpoint")
    moments = collect_moments(graph, context.task, wanted, inputs) if inputs and wanted else {}
    curves, probes = list[tuple[Move, Mapping]](), dict[int, tuple[Probe, float]]()
    for move in track(moves, "Estimating each change's error"):
        for curve in move.curves(moments):
            if others and curve.probe:
                probes[len(curves)] = curve.probe(curve.probed), curve.errors[curve.probed]
            curves.append((move, curve.errors))
    factors = {}
    if others and probes:
        parts, expected = zip(*probes.values(), strict=True)
        found = probed_errors(graph, context.task, parts, others)
        factors = dict(zip(probes, corrections(found, expected), strict=True))
    errors: dict[Move, dict[Hashable, float]] = {move: {} for move in moves}
    for index, (move, own) in enumerate(curves):
        errors[move] |= {setting: factors.get(index, 1.0) * error for setting, error in own.items()}
    return errors


def applied(
    context: Context,
    settings: Settings,
    inputs: Calibration | None,
    frozen: Collection[str] = (),
    size: Shape | None = None,
) -> Graph:
    """Make the moves, and refit the result on any `inputs`, but for excluded layers and `frozen` tensors.

    With a `size`, the result is for pictures of that height and width, as the inputs are.
    """
    edit = Edit(original := context.model.graph)
    for move, setting in track(settings.items(), "Changing layers"):
        edit = move.apply(edit, setting)
    if size:
        edit, original = replace(edit, graph=resized(edit.graph, size)), resized(original, size)
    excluded = (node for layer in context.layers if layer.is_excluded for node in layer.nodes)
    frozen = {*frozen, *(key for node in excluded for key in node.tensors.values())}
    return refitted(edit, original, inputs, frozen) if inputs and settings else edit.graph
