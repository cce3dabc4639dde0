"""Adding to a Program the way from a frame to its first layer, and from its outputs to an answer."""

from dataclasses import replace
from math import prod

import numpy as np
import torch

from edgepack.compiler import codegen
from edgepack.compiler.program import Picture, Program
from edgepack.compiler.steps import Network
from edgepack.formats.head import Head
from edgepack.formats.preprocessing import LETTERBOX_GREY
from edgepack.graph.graph import Shape
from edgepack.hardware.core import Core, round_up
from edgepack.kernels.codegen.kernel import Kernel
from edgepack.kernels.ops.frames import Across, Down, band_of
from edgepack.kernels.ops.layout import Transpose
from edgepack.kernels.ops.quantised import Convert
from edgepack.kernels.ops.shrinking import Shrink
from edgepack.models.input_drift import refuse_stored_guess
from edgepack.models.inputs import picture_shape, takes_pixels
from edgepack.models.model import Model
from edgepack.models.pictures import normalise
from edgepack.models.resizing import Shortcut
from edgepack.nn.integer import CentredRounding
from edgepack.util.errors import EdgepackError

_PIXEL_VALUES = np.arange(256, dtype=np.uint8)


def with_vision(program: Program, network: Network, model: Model, core: Core, head: Head | None) -> Program:
    """Add the frame kernels and the head. A model that takes no frames gets the reason, for its program."""
    shape, steps = picture_shape(model), model.preprocessing
    program = replace(program, takes_pixels=takes_pixels(model))
    if shape is None or len(program.inputs) != 1 or shape[0] != 1 or shape[1] not in (1, 3):
        return program
    if not (steps and steps.normalises):
        reason = "the model does not say how pictures are normalised; build it with --mean and --std"
        return replace(program, no_picture=reason)
    _, channels, height, width = shape
    try:
        # The table is in the model's order of channels, and so are the pixels that are looked up in it.
        table = normalise(np.repeat(_PIXEL_VALUES[None, :, None], channels, 2), steps).reshape(channels, -1)
        if model.input_shapes[0] == shape:
            refuse_stored_guess(model, np.zeros(shape[1:], np.float32))
    except EdgepackError as doubt:
        return replace(program, no_picture=str(doubt))
    offset, first_call = program.inputs[0].offset, 0
    pitches = (1, height * width) if model.input_shapes[0] == shape else (channels, 1)
    outer, window, shortcut = shape[2:], (0.0, 0.0, 1.0, 1.0), Shortcut.of(model)
    entry = _entry(network, shape, bool(shortcut))
    if shortcut and isinstance(entry, Shrink):
        (height, width), window = shortcut.size, shortcut.window
        outer = shortcut.size if steps.fitting == "letterbox" else outer
    if isinstance(entry, Convert) and entry.qparams:
        offset, first_call = program.calls[0].args[-1].offset, 1
        table = CentredRounding(entry.centre, entry.qparams)(torch.from_numpy(table)).numpy().astype(np.int8)
    elif isinstance(entry, Transpose | Shrink):
        offset, first_call, pitches = program.calls[0].args[-1].offset, 1, (entry.pitch, 1)
        if entry.qparams:
            table = entry.qparams.quantise(torch.from_numpy(table)).numpy().astype(np.int8)
    added = table - _PIXEL_VALUES
    shifts = tuple(added[:, 0].tolist()) if table.dtype == np.int8 and not np.ptp(added, 1).any() else ()
    target = (channels, height, width, table.dtype.name, *pitches, LETTERBOX_GREY, shifts)
    across = [_compiled(core, Across(core, is_fine)) for is_fine in (False, True)]
    down = [_compiled(core, Down(core, is_fine, *target)) for is_fine in (False, True)]
    table_offset = round_up(program.weight_bytes, 64)
    picture = Picture(
        across=tuple(code.symbol for code in across),
        down=tuple(code.symbol for code in down),
        band=band_of(core),
        scratch_bytes=down[0].launch.scratch_bytes,
        shape=(1, channels, height, width),
        steps=steps,
        table_offset=table_offset,
        offset=offset,
        first_call=first_call,
        outer=outer,
        window=window,
    )
    return replace(
        program,
        objects=(*program.objects, *(code.path for code in across + down)),
        weights=(*program.weights, (table_offset, table)),
        weight_bytes=table_offset + table.nbytes,
        picture=picture,
        head=head,
    )


def _entry(network: Network, shape: Shape, may_shrink: bool) -> Transpose | Shrink | Convert | None:
    """Return the first kernel if it only brings the input to the layers' layout, and alone reads it."""
    (given, given_shape, _), (first, *others) = network.inputs[0], network.steps
    readers = [*(step.operands for step in others), *network.outputs]
    kernel, is_alone = first.kernel, not any(each is given for reader in readers for each in reader)
    if isinstance(kernel, Shrink) and may_shrink:
        return kernel
    if isinstance(kernel, Convert) and kernel.qparams and first.operands[0] is given and is_alone:
        return kernel if given_shape != shape and kernel.pixels == prod(shape) else None
    if isinstance(kernel, Transpose) and kernel.to_image and first.operands[0] is given and is_alone:
        is_whole = given_shape == shape and (kernel.channels, kernel.pixels) == (shape[1], prod(shape[2:]))
        return kernel if is_whole else None
    return None


def _compiled(core: Core, kernel: Kernel) -> codegen.Compiled:
    symbol = codegen.symbol_of(core, kernel)
    return codegen.cached(symbol) or codegen.compile_kernel(core, kernel, symbol)
