"""What each layer may become in a search."""

from collections.abc import Iterator, Sequence
from itertools import count, takewhile

from torch import nn

from edgepack.graph.forms import TUCKER
from edgepack.methods.factorise.basis_layout import basis_obstacle
from edgepack.methods.factorise.lowrank.pairs import forms_of
from edgepack.methods.factorise.lowrank.tucker import takes_tucker
from edgepack.methods.layers import NEGLIGIBLE, Budget, Layer, Option
from edgepack.methods.search.time_budget import TimeBudget, budget_of_time

# A basis shallower than this has too few filters to choose from, and never wins.
_BASIS_DEPTH = 16
_LEAST = 0.15
"""Below this share of a layer's MACs, which is seldom chosen, one rank an octave is timed."""


def offer(
    layers: Sequence[Layer], budgets: Sequence[Budget], form: str, step: int
) -> tuple[dict[str, list[Option]], dict[str, str]]:
    """The layers' options, and the reason for each layer that has none."""

    # The first convolution and the dense layers are the most fragile, so stay where there is little to win.
    def negligible(part: list[Layer]) -> bool:
        return all(b.original(part) - b.fixed < NEGLIGIBLE * b.original(layers) for b in budgets)

    dense_layers = [layer for layer in layers if isinstance(layer.module, nn.Linear)]
    skip_dense = negligible(dense_layers)
    options, reasons = {}, {}
    timed = budget_of_time(budgets)
    for layer in (layer for layer in layers if not layer.obstacle):
        if skip_dense if layer in dense_layers else layer.reads_input and negligible([layer]):
            reasons[layer.name] = f"under {NEGLIGIBLE:.0%} of the cost"
        elif not (found := [o for shape in _forms(layer, form) for o in _ladder(layer, *shape, step)]):
            conv = layer.module
            depthwise = isinstance(conv, nn.Conv2d) and 1 < conv.groups == conv.in_channels
            reasons[layer.name] = "depthwise" if depthwise else f"too small to gain at rank {max(step, 2)}"
        elif timed and not (found := _worth_timing(layer, found, step, timed, len(budgets) > 1)):
            reasons[layer.name] = "no form of it is faster"
        else:
            options[layer.name] = found
    return options, reasons


def _forms(layer: Layer, wanted: str) -> list[tuple[str, int]]:
    """With their splits."""
    dense, possible = layer.dense, forms_of(layer.dense)
    if wanted == TUCKER and takes_tucker(dense):
        return [(TUCKER, 1)]
    if wanted == TUCKER:
        wanted = "channel"
    if wanted == "auto" and len(possible) > 1:
        # With few input channels, as in an image, the spatial form's matrix has too few rows to choose from.
        wanted = "channel" if layer.reads_input or dense.kernel_size[0] == 1 else "spatial"
    forms = [(form, 1) for form in ([wanted] if wanted in possible else possible)]
    forms += [(TUCKER, 1)] * (wanted == "all" and takes_tucker(dense))
    if wanted == "all" and len(possible) > 1 and not basis_obstacle(layer):
        width = dense.in_channels
        forms += [
            ("basis", splits) for splits in (2, 4) if width % splits == 0 and width >= splits * _BASIS_DEPTH
        ]
    return forms


def _ladder(layer: Layer, form: str, splits: int, step: int) -> list[Option]:
    """The multiples of `step` at which the pair has fewer MACs and fewer weights. Rank 1 has no curve."""
    options: Iterator[Option] = (layer.option(form, rank, splits) for rank in count(max(step, 2), step))
    if form == TUCKER:
        options = takewhile(lambda option: (option.rank or 0) < layer.widths[1], options)
    return list(
        takewhile(lambda option: option.macs < layer.macs and option.weights < layer.weights, options)
    )


def _worth_timing(
    layer: Layer, options: list[Option], step: int, budget: TimeBudget, keep_slower: bool
) -> list[Option]:
    """Past 64, only four ranks an octave (80, 96, 112, 128, 160, ...), which fill whole register tiles.

    Time rises with rank, but for dips where the tiles fit. So a form is given up once it is well past dense.
    """
    dense_ms = budget.cost(layer, Option.dense(layer))
    kept, given_up = [], set()
    for option in options:
        steps, form = (option.rank or 0) // step, (option.form, option.splits)
        if option.macs < _LEAST * layer.macs and steps & steps - 1:
            continue
        if form in given_up or (steps > max(64 // step, 4) and steps % (1 << steps.bit_length() - 3)):
            continue
        if keep_slower or (ms := budget.cost(layer, option)) < dense_ms:
            kept.append(option)
        elif ms > 1.15 * dense_ms:
            given_up.add(form)
    return kept
