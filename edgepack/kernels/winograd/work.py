"""What the passes of a Winograd convolution do, for the cost model."""

from dataclasses import replace

from edgepack.hardware.core import ceil_div
from edgepack.hardware.cost import Family, Flow
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.winograd.plan import Plan, ScratchLayout

_LOOP = 20
"""It takes this many instructions to find a tile's places, or a position's."""


def _needed(plan: Plan, layout: ScratchLayout) -> float:
    """Return the share of the positions that are multiplied."""
    return layout.tiling.products / (plan.positions * layout.tiling.tiles)


def input_bytes(plan: Plan, layout: ScratchLayout) -> float:
    return layout.input_bytes * _needed(plan, layout)


def input_counts(plan: Plan, layout: ScratchLayout) -> dict[Family, float]:
    down, across = plan.down, plan.across
    rounds = len(plan.rounds_in)
    each = (1 + (1 + plan.is_integer / 2) * (1 + 2 * rounds) / 3) * plan.positions + rounds * _LOOP
    each += across.products * down.operations.input + down.products * across.operations.input
    return {"transform": each * layout.tiling.tiles * plan.groups * plan.padded_depth / plan.in_lanes}


def input_flows(plan: Plan, layout: ScratchLayout) -> list[Flow]:
    """Return the flow of the input rows that are read again, as neighbouring rows of tiles overlap."""
    rows, pixels = plan.down.products * layout.tiling.down.tiles, layout.tiling.across.size
    row = plan.conv.dtype.nbytes(pixels * plan.conv.in_pitch)
    return [
        Flow("own", False, (rows - layout.tiling.down.size) * row, 0, layout.input_bytes + layout.share_bytes)
    ]


def filter_instructions(plan: Plan) -> float:
    """Return the instructions that transform the filters of one input channel and a vector of outputs."""
    loads = plan.taps * plan.readings
    operations = plan.across.taps * plan.down.operations.filter
    operations += plan.down.products * plan.across.operations.filter
    return (
        plan.compact
        * (loads * (1 + plan.is_integer / 2 + plan.conv.widens) + operations + plan.positions)
        / plan.step
    )


def panel_counts(plan: Plan, layout: ScratchLayout, finish: float, shares: int) -> dict[Family, float]:
    """Count the panels' instructions, with `finish` for each output vector. The busiest thread counts."""
    gemm, tiling, down, across = plan.gemm, layout.tiling, plan.down, plan.across
    each: float = len(plan.rounds_out) * (plan.positions + _LOOP)
    each += across.outputs * down.operations.output + down.products * across.operations.output
    each += down.outputs * across.outputs * (1 + plan.compact + plan.is_integer + finish)
    overhead = 0.0
    for height, count in tiling.heights.items():
        for adds, blocks in ((False, 1), (True, plan.depth / gemm.depth - 1)):
            tiled = replace(gemm, tile=replace(plan.tile(height), residual=adds))
            overhead += blocks and count * blocks * (tiled.overhead(height) + _LOOP / 2 * gemm.panels)
    times = ceil_div(plan.groups * gemm.panels, shares) * shares / gemm.panels
    transforms = tiling.tiles * each * _needed(plan, layout) + plan.depth * filter_instructions(plan)
    return {
        "tile": times * overhead,
        "multiply_add": times * gemm.arithmetic(tiling.products) * plan.depth / gemm.depth,
        "transform": times * gemm.vectors * transforms,
    }


def panel_flows(plan: Plan, layout: ScratchLayout, shares: int) -> list[Flow]:
    """Return the flows of what the panels read or write more than once."""
    conv, panels, needed = plan.conv, plan.gemm.panels, _needed(plan, layout)
    inputs, products = input_bytes(plan, layout) / plan.groups, layout.product_bytes * needed
    filters = layout.share_bytes - layout.product_bytes
    weights = conv.weight_dtype.nbytes(plan.column_words * plan.width)
    pixels = layout.tiling.down.size * layout.tiling.across.size * layout.tiling.copies
    written = conv.out_dtype.nbytes(plan.width)
    # What a thread touches in the time of a panel, of a block, and of a batch.
    panel = products + filters + weights + pixels * max(written, LINE_BYTES) * (1 + conv.residual)
    block = products + filters + (inputs + weights) / plan.blocks if plan.blocks > 1 else inputs + panel
    batch = filters + weights / plan.blocks + (inputs / plan.blocks + products) / len(plan.batches)
    again = pixels * min(max(0, LINE_BYTES - written), written * (panels - 1))
    flows = [
        Flow("repeated", False, inputs * (1 - 1 / panels), inputs, panel)
        if shares > 1
        else Flow("own", False, inputs * (1 - 1 / panels), weights, inputs + panel - weights),
        Flow("own", True, products * plan.blocks, 0, block),
        Flow("own", False, weights * (plan.readings - 1) * plan.compact, 0, batch),
        Flow("own", True, filters * len(plan.batches) * plan.blocks, 0, batch),
        Flow("passed" if shares > 1 else "own", True, again, 0, inputs / shares + panel),
        Flow("own", False, again * conv.residual, 0, inputs / shares + panel),
    ]
    return [flow._replace(size=flow.size * plan.groups * panels) for flow in flows if flow.size]
