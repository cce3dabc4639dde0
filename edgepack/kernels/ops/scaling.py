"""From a float32 image back to int8 in one pass: an activation, factors for each channel, and rounding.

After a convolution it is one more stage of the strip, so that the float32 map never leaves the cache.
"""

from dataclasses import dataclass

from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.ops.quantised import conversion_instructions, quantise
from edgepack.kernels.stages import Pass, Stage, Strip
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT32, INT8

_UNIT = 2048
"""A unit of the pass has this many values."""
_LANES = 16


@dataclass
class Scaling(Stage):
    """The stage's `weights` are a gain for each channel, and its `bias` a gate that the network computed."""

    core: Core
    window: Window
    in_pitch: int
    out_pitch: int
    activation: Activation | None
    has_gains: bool
    has_gate: bool
    qparams: QuantParams | None
    """Without these it gives float32."""
    are_slopes: bool = False
    """If true, the gains multiply only what is below zero, as a PReLU's slopes do."""

    def __post_init__(self) -> None:
        self.out_dtype = INT8 if self.qparams else FLOAT32

    @property
    def name(self) -> str:
        product = "prelu" if self.are_slopes else (self.has_gains or self.has_gate) and "mul"
        parts = self.activation and self.activation.op, product
        return "_".join(each for each in (*parts, self.qparams and "quantise") if isinstance(each, str))

    def passes(self, rows: int, together: bool) -> list[Pass]:
        pixels, size = rows * self.window.size[1], ceil_div(_UNIT, self.out_pitch)
        block, cost = self.core.block(self.out_dtype), self.activation.instructions if self.activation else 0
        lanes = _LANES if cost < 8 else block  # A long formula needs the registers.

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            source = strip.source + strip.first_row * self.in_row
            factors = ([strip.weights] if self.has_gains else []) + ([strip.bias] if self.has_gate else [])
            for first, count in b.tile_at(unit, pixels, size):
                with b.loop(count) as pixel:
                    for channel, length in b.tiles(self.out_pitch, lanes):
                        x = b.load(
                            source + ((first + pixel) * self.in_pitch + channel), round_up(length, block)
                        )
                        x = self.activation(b, x) if self.activation else x
                        for each in factors:
                            x, factor = b.let(x), b.load(each + channel, round_up(length, block))
                            is_slope = self.are_slopes and each is factors[0]
                            x = tirx.Select(x >= 0.0, x, x * factor) if is_slope else x * factor
                        x = quantise(b, x, self.qparams) if self.qparams else x
                        b.store_first(strip.target + ((first + pixel) * self.out_pitch + channel), x, length)

        each = (
            2
            + cost
            + 2 * (self.has_gains + self.has_gate + self.are_slopes)
            + conversion_instructions(self.core) * bool(self.qparams)
        )
        vectors = pixels * self.out_pitch / self.core.channel_block
        return [Pass(ceil_div(pixels, size), emit, {"pointwise": each * vectors})]
