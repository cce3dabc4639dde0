"""Give a model another size of input, and find what its program does with frames if it resizes its own."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape, channels_first
from edgepack.graph.resizing import resized
from edgepack.graph.shrinking import shrinking_of, without_shrinking
from edgepack.graph.vocabulary import Unsupported, require
from edgepack.models import pictures
from edgepack.models.heads import head_of_one
from edgepack.models.model import Model
from edgepack.models.rebuild import with_graph
from edgepack.util.errors import EdgepackError


def for_shape(steps: Preprocessing | None, old: Shape, new: Shape) -> Preprocessing | None:
    """Return the preprocessing for another input. A centre crop keeps its share of the picture."""
    old, new = channels_first(old), channels_first(new)
    if old[1:2] != new[1:2]:  # It was meant for other channels.
        return None
    if steps and steps.resize and len(old) == len(new) == 4:
        return steps.model_copy(update={"resize": round(steps.resize * min(new[2:]) / min(old[2:]))})
    return steps


def with_input_size(model: Model, size: Shape) -> Model:
    """Return the model as it would be exported for pictures of this height and width, or say why it can't."""
    try:
        require(not (model.preprocessing and model.preprocessing.anchors), "its anchors are for its own size")
        require(not _gives_shares(model), "it divides its boxes by its old size")
        graph = resized(model.graph, size)
    except Unsupported as error:
        height, width = channels_first(model.input_shapes[0])[2:]
        raise EdgepackError(
            f"{model.name} was saved for pictures of {width}x{height}, and cannot be worked out for "
            f"{size[1]}x{size[0]}: {error}. Choose sides that differ from its own by multiples of its "
            f"largest stride, or export it again for this size (in Ultralytics, imgsz={size[0]},{size[1]})."
        ) from error
    steps = for_shape(model.preprocessing, model.input_shapes[0], graph.shapes[graph.inputs[0]])
    return with_graph(replace(model, preprocessing=steps), graph)


def _gives_shares(model: Model) -> bool:
    """Return whether the model is a detector whose boxes are shares of the input."""
    with suppress(EdgepackError):
        return bool((head := head_of_one(model)) and head.units != (1, 1))
    return False


@dataclass(frozen=True)
class Shortcut:
    """A frame skips a model's own crop and resize, and is resized once, to what its layers read."""

    model: Model
    outer: Shape
    """A frame is fitted as if to an input of this height and width."""
    window: tuple[float, float, float, float]
    """Of that fit, the part within these corners is kept. They are shares, with x first."""
    size: Shape

    @classmethod
    def of(cls, model: Model) -> "Shortcut | None":
        steps = model.preprocessing
        if not (steps and steps.shrinks and (shrinking := shrinking_of(model.graph))):
            return None
        outer, (top, left, height, width) = channels_first(model.input_shapes[0])[2:], shrinking.window
        if steps.fitting == "letterbox" and (height, width) != outer:
            return None
        window = left / outer[1], top / outer[0], (left + width) / outer[1], (top + height) / outer[0]
        return cls(model, outer, window, model.graph.shapes[shrinking.resize.output][2:])

    def rest(self) -> Model:
        """Return the model from its layers on."""
        shrinking = shrinking_of(self.model.graph)
        assert shrinking
        return with_graph(self.model, without_shrinking(self.model.graph, shrinking))

    def fitted(self, pixels: np.ndarray) -> np.ndarray:
        """Fit a frame `[height, width, channels]` to the input of `rest`, as `runtime/frames.c` does."""
        steps, shape = (
            self.model.preprocessing,
            (1, channels_first(self.model.input_shapes[0])[1], *self.size),
        )
        assert steps
        if steps.fitting == "letterbox":
            return pictures.fit_pixels(pixels, shape, steps)
        whole = pictures.Placement.of(pixels.shape[:2], self.outer, steps)
        return pictures.fit_pixels(pixels, shape, steps, whole.part(self.window, self.size))
