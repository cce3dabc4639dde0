"""A compiled model before linking: what `runtime/model.h` declares, in Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from edgepack.formats.head import Head
from edgepack.formats.preprocessing import Preprocessing
from edgepack.util.dtype import FLOAT32, DType


@dataclass(frozen=True)
class Arg:
    space: Literal["arena", "weights", "zeros", "unpacked"]
    offset: int


@dataclass(frozen=True)
class Call:
    symbol: str
    args: tuple[Arg, ...]
    rounds: int
    tasks: tuple[int, ...]
    shared_scratch: bool
    trace_offset: int = 0
    trace_bytes: int = 0


@dataclass(frozen=True)
class Port:
    offset: int
    shape: tuple[int, ...]
    dtype: DType = FLOAT32
    name: str = ""


@dataclass(frozen=True)
class Picture:
    """This says how a frame becomes what the first layer reads."""

    across: tuple[str, ...]
    down: tuple[str, ...]
    """Each pass has two symbols: for whole pixel values, and for finer ones."""
    band: int
    scratch_bytes: int
    shape: tuple[int, ...]
    """The shape is NCHW, whatever the input's layout."""
    steps: Preprocessing
    table_offset: int
    offset: int
    first_call: int
    outer: tuple[int, ...]
    """A frame is fitted as if to this height and width."""
    window: tuple[float, ...]
    """The part of that fit within these corners, which are shares of it, is what the first layer reads."""


@dataclass(frozen=True)
class Program:
    objects: tuple[Path, ...]
    """These position-independent object files define the calls' symbols, and are named by their content."""
    calls: tuple[Call, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: tuple[tuple[int, np.ndarray], ...]
    """These are contiguous arrays with their byte offsets, in rising order. The gaps hold zeros."""
    weight_bytes: int
    arena_bytes: int
    zeros_bytes: int
    thread_scratch_bytes: int
    shared_scratch_bytes: int
    setup: Call | None = None
    """This call runs once, and fills the unpacked weights."""
    unpacked_bytes: int = 0
    picture: Picture | None = None
    no_picture: str = "the model's input is not one picture of one or three channels"
    head: Head | None = None
    takes_pixels: bool = False
    sieve_offset: int = 0
    sifted_calls: int = 0
    """This many calls at the end use a detector's sieve. With none there is no sieve."""
