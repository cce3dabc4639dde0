"""The share of non-zero DCT coefficients below which the frequency-domain kernel beats the dense one.

python -m benchmarks.dct_density [BOARD ...]
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.fft import idctn

from edgepack.boards.runner import Job
from edgepack.boards.select import runner_here
from edgepack.compiler.assemble import assemble
from edgepack.compiler.link import link
from edgepack.compiler.steps import Constant
from edgepack.graph.window import Window
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels.schedules import Chain, choose_kernel, conv_kernel, ranked_schedules
from edgepack.kernels.stages import Conv
from edgepack.measure.tuning_case import TuningCase

LAYERS = [(16, 32), (64, 8), (64, 28), (256, 14)]
"""The channels and the side of each 3x3 layer."""
DENSITIES = [0.02, 0.05, 0.1, 0.2, 0.4]


def time_ratios(board: str, channels: int, side: int) -> tuple[list[float], list[bool], str]:
    """At each density: the sparse kernel's time over the dense one's, and whether the compiler takes it."""
    profile = load_profile(board)
    core, runner, rng = Core.of(profile), runner_here(profile), np.random.default_rng(0)
    conv = Conv(Window((side, side), (3, 3), padding=(1, 1, 1, 1)), channels, channels, channels)
    chain = Chain(1, (conv,))
    dense, (spectra, bias) = choose_kernel(core, chain)[0], TuningCase(chain).filters[0]
    ratios, chosen = [], []
    for density in DENSITIES:
        kept = rng.random(spectra.shape) < density
        case = TuningCase(chain)
        case.filters = [(idctn(spectra * kept, axes=(2, 3), norm="ortho"), bias)]
        packed = Chain(1, (replace(conv, dct_nonzeros=int(kept.sum())),))
        ranked = ranked_schedules(core, packed)
        schedule = next(each for each in ranked if each.algorithms[0].family == "dct")
        sparse = conv_kernel(core, packed, schedule)
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder) / "run"
            network = case.network([dense, sparse])
            (stage,) = sparse.stages
            network.steps[3].operands[3] = Constant(partial(stage.pack, spectra * kept))
            link(assemble(network, core, quiet=True), profile, program)
            result = runner.run(Job(program, case.inputs, 2, core.count, runs=200, warmup=0))
        expected = case.expected
        np.testing.assert_allclose(result.outputs, [expected] * 2, atol=1e-4 * np.abs(expected).max())
        ratios.append(result.kernel_ms[3] / result.kernel_ms[1])
        chosen.append("dct" in choose_kernel(core, packed)[0].name)
    return ratios, chosen, result.timing


def main(boards: list[str]) -> None:
    print("| Board | Layer | " + " | ".join(f"{density:.0%}" for density in DENSITIES) + " | Wins below |")
    print("|---" * (len(DENSITIES) + 3) + "|")
    for board in boards:
        for channels, side in LAYERS:
            ratios, chosen, timing = time_ratios(board, channels, side)
            cells = [
                f"**{ratio:.2f}**" if taken else f"{ratio:.2f}"
                for ratio, taken in zip(ratios, chosen, strict=True)
            ]
            even = (
                f"{np.interp(1, ratios, DENSITIES):.0%}"
                if ratios[0] < 1
                else f"under {DENSITIES[0]:.0%}, if at all"
            )
            print(
                f"| {board} ({timing}) | {channels} at {side}x{side} | {' | '.join(cells)} | {even} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["pi4", "odroid", "host"])
