"""List the forms and ranks that a low-rank search may give each layer."""

from collections.abc import Sequence
from itertools import count, takewhile

from edgepack.graph.forms import TUCKER
from edgepack.methods.factorise.views import Setting, View, forms_of
from edgepack.methods.layers import NEGLIGIBLE, Budget, Cost, Layer, Option

_BASIS_DEPTH = 16
"""A basis shallower than this has too few filters to choose from, and never wins."""
_LEAST = 0.15
"""Below this share of a layer's MACs, which is seldom chosen, one rank an octave is timed."""


def offer(
    layers: Sequence[Layer], budgets: Sequence[Budget], form: str, step: int, ms: Cost | None = None
) -> tuple[list[list[Setting]], dict[str, str]]:
    """List each layer's settings, and give the reason for each layer that has none.

    `ms` is the cost of the budget of time, if there is one.
    """

    # The first convolution and the dense layers are the most fragile, so stay where there is little to win.
    def negligible(part: list[Layer]) -> bool:
        return all(b.original(part) - b.fixed < NEGLIGIBLE * b.original(layers) for b in budgets)

    dense_layers = [layer for layer in layers if layer.nodes[0].op == "linear"]
    skip_dense, offered, reasons = negligible(dense_layers), [], {}
    for layer in (layer for layer in layers if not layer.obstacle):
        if skip_dense if layer in dense_layers else layer.reads_input and negligible([layer]):
            reasons[layer.name] = f"under {NEGLIGIBLE:.0%} of the cost"
        elif not (found := [(view, rank) for view in _views(layer, form) for rank in _ranks(view, step)]):
            depthwise = 1 < layer.form.groups == layer.form.in_channels
            reasons[layer.name] = "depthwise" if depthwise else f"too small to gain at rank {max(step, 2)}"
        elif ms and not (found := _worth_timing(layer, found, step, ms, len(budgets) > 1)):
            reasons[layer.name] = "no form of it is faster"
        else:
            offered.append(found)
    return offered, reasons


def _views(layer: Layer, wanted: str) -> list[View]:
    possible, width = forms_of(layer), layer.form.in_channels
    if wanted == "auto":
        # With few input channels, as in an image, the spatial form's matrix has too few rows to choose from.
        wanted = "channel" if layer.reads_input or layer.form.window.kernel[0] == 1 else "spatial"
    forms = {"best": ["spatial", "channel"], "all": ["spatial", "channel", TUCKER]}.get(wanted, [wanted])
    forms = [form for form in forms if form in possible] or ["channel" if layer.form.on_images else "fc"]
    views = [View(form, (layer,)) for form in forms]
    if wanted == "all" and {"spatial", "basis"} <= set(possible):
        views += [
            View("basis", (layer,), (n,)) for n in (2, 4) if width % n == 0 and width >= n * _BASIS_DEPTH
        ]
    return views


def _ranks(view: View, step: int) -> list[int]:
    """List the multiples of `step` at which the layer has fewer MACs and weights. Rank 1 has no curve."""
    (layer,) = view.layers

    def saves(rank: int) -> bool:
        option = view.option(layer, rank)
        return rank < view.shape[1] and option.macs < layer.macs and option.weights < layer.weights

    return list(takewhile(saves, count(max(step, 2), step)))


def _worth_timing(
    layer: Layer, settings: list[Setting], step: int, ms: Cost, keep_slower: bool
) -> list[Setting]:
    """Past 64, keep only four ranks an octave (80, 96, 112, 128, 160, ...), which fill whole register tiles.

    Time rises with rank, but for dips where the tiles fit. So a form is given up once it is well past dense.
    """
    dense_ms, kept, given_up = ms(layer, Option.dense(layer)), [], set()
    for view, rank in settings:
        steps, option = rank // step, view.option(layer, rank)
        if option.macs < _LEAST * layer.macs and steps & steps - 1:
            continue
        if view in given_up or (steps > max(64 // step, 4) and steps % (1 << steps.bit_length() - 3)):
            continue
        if keep_slower or (own := ms(layer, option)) < dense_ms:
            kept.append((view, rank))
        elif own > 1.15 * dense_ms:
            given_up.add(view)
    return kept
