"""Programs made of the kernels in kernels.c, and what NumPy says that they compute."""

from functools import cache
from pathlib import Path

import numpy as np

from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.compiler.link import link
from edgepack.compiler.program import Arg, Call, Port, Program
from edgepack.hardware.catalogue import load_profile
from edgepack.runtime import zig

KERNELS = Path(__file__).with_name("kernels.c")
SLOT = 4096


@cache
def kernel_object(isa, folder):
    path = folder / f"kernels-{isa}.o"
    zig.run("cc", *zig.target_flags(isa), "-fPIC", "-c", KERNELS, "-o", path)
    return path


def factors(size):
    return np.linspace(-2, 2, size, dtype=np.float32)


def example(objects=(), shape=(1, 3, 7), rounds=5):
    """One input; two outputs: the input scaled, and that rotated `rounds` times."""
    size = int(np.prod(shape))
    x, scaled, rotated = (Arg("arena", index * SLOT) for index in range(3))
    return Program(
        objects=tuple(objects),
        calls=(
            Call(
                "scale", (x, Arg("weights", 128), Arg("zeros", 0), scaled), 1, (size,), False, SLOT, 4 * size
            ),
            Call("rotate", (Arg("weights", 0), scaled, rotated), rounds, (size, size), True),
        ),
        inputs=(Port(0, shape),),
        outputs=(Port(SLOT, shape), Port(2 * SLOT, shape)),
        weights=((0, np.array([size], np.int32)), (128, factors(size))),
        weight_bytes=128 + 4 * size,
        arena_bytes=3 * SLOT,
        zeros_bytes=4 * size,
        thread_scratch_bytes=4,
        shared_scratch_bytes=4 * size,
    )


def expected(x, rounds=5):
    """The outputs of `example` for each row of x."""
    rows = x.reshape(len(x), -1).astype(np.float32)
    scaled = np.exp(rows) * factors(rows.shape[1])
    rotated = np.roll(scaled, -rounds, axis=1) + sum(range(rounds))
    return [scaled.reshape(x.shape), rotated.reshape(x.shape)]


def bare(objects, *calls, arena_bytes=SLOT):
    """Calls of (symbol, tasks) on the arena, with an input and an output that mean nothing."""
    calls = tuple(Call(symbol, (Arg("arena", 0),), 1, (tasks,), False) for symbol, tasks in calls)
    return Program(tuple(objects), calls, (Port(0, (1,)),), (Port(0, (1,)),), (), 0, arena_bytes, 0, 4, 0)


def random_input(shape=(1, 3, 7)):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def linked(program, board, folder):
    link(program, load_profile(board), folder / "run")
    return folder / "run"


def runner_for(board):
    profile = load_profile(board)
    return LocalRunner(profile) if board == "host" else QemuRunner(profile, count=False)
