"""List the smaller inputs that a model may get, and work at one of them.

A candidate is made as a network for the small input, from the original at that size and on pictures that are
resized to it. Only when it is finished does it get the crop and resize that let it take the original's input.
A model for a camera's frames gets none: it takes the small input, and its answers are moved for scoring.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import product
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.data.changed import changed
from edgepack.data.samples import Samples
from edgepack.formats.frontier import View
from edgepack.formats.preprocessing import LETTERBOX_GREY, Preprocessing
from edgepack.graph.graph import Shape
from edgepack.graph.resizing import resized
from edgepack.graph.shrinking import INPUT_MODE, with_enlarged_output, with_shrinking
from edgepack.graph.vocabulary import Unsupported
from edgepack.methods.core.context import Context
from edgepack.methods.layers import excluded_names, list_layers
from edgepack.models.inputs import picture_shape
from edgepack.models.model import Model
from edgepack.models.pictures import Placement, normalise
from edgepack.models.rebuild import with_graph
from edgepack.models.resizing import with_input_size
from edgepack.tasks.boxes import Detection
from edgepack.tasks.classes import Classification
from edgepack.tasks.maps import Segmentation
from edgepack.tasks.metric import OwnMetric
from edgepack.tasks.task import Relocation, Task
from edgepack.tasks.values import Embedding, Regression
from edgepack.training.evaluation import task_of
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_LEAST_SCALE, _STEPS = 0.42, 14
"""A side shrinks to no less than this share, in steps of which it has at least so many."""
_MOST_PADDING = 0.09
"""A smaller letterbox is passed over if more than this share of it is padding."""
_MAX_SIDE = 8192


def parse_frames(frames: str | Sequence[int] | None) -> tuple[int, int] | None:
    """Return the height and width of a camera's frames, which are given with the width first."""
    if frames is None:
        return None
    text = "x".join(map(str, frames)) if isinstance(frames, tuple | list) else str(frames)
    found = re.fullmatch(r"(\d{1,5})\s*[xX,]\s*(\d{1,5})", text.strip())
    if not found or not all(1 <= int(side) <= _MAX_SIDE for side in found.groups()):
        raise EdgepackError(f"--frames is {frames!r}; give the camera's width and height, as in 1280x720")
    return int(found[2]), int(found[1])


class Sizes:
    """The context is the original's. None, in place of a view, stands for its own input."""

    def __init__(self, context: Context, frames: tuple[int, int] | None, keeps_size: bool) -> None:
        self.context, self.model, self.keeps_size = context, context.model, keeps_size
        self.steps = self.model.preprocessing or Preprocessing()
        self.task = context.task.task if isinstance(context.task, OwnMetric) else context.task
        self.outer: Shape = (picture_shape(self.model) or ())[2:]
        self.frames = frames if self.outer and isinstance(self.task, Detection | Segmentation) else None
        self.context_at, self.home = cache(self._context_at), self._home()
        """`home` is the largest input that candidates get: the original's, without any needless padding."""
        if frames and not self.frames:
            note(f"{self.model.name} is not known to be a detector or a segmenter, so it needs no --frames.")
        elif frames and self.task is not context.task:
            raise EdgepackError("--frames changes the outputs' shapes, which --metric reads; give only one")
        elif isinstance(self.task, Detection) and not (frames or keeps_size):
            note("A detector keeps its input's size. With --frames WxH the search may choose a smaller one.")

    def _fits(self, size: Shape) -> bool:
        """Return whether the graph can be worked out for this size, and back from it for its own."""
        graph = self.model.graph
        with suppress(Unsupported):
            back = resized(resized(graph, size), self.outer).shapes
            return all(back[name] == shape for name, shape in graph.shapes.items() if name in back)
        return False

    @cached_property
    def _step(self) -> int:
        """Return the least number of pixels by which the network's input can shrink."""
        least = max(2 ** (min(self.outer) // _STEPS).bit_length() // 2, 2)
        steps = [step for step in (least << power for power in range(5)) if step < min(self.outer)]
        return next((step for step in steps if self._fits(tuple(n - step for n in self.outer))), 2 * least)

    def _letterboxes(self) -> Iterator[View]:
        """Yield each input that fits the frames with less than a step to spare, the largest first."""
        assert self.frames
        shown = Placement.of(self.frames, self.outer, self.steps).inner
        sizes = product(*(range(side, 0, -self._step) for side in self.outer))
        for height, width in sorted(sizes, key=prod, reverse=True):
            inner = Placement.of(self.frames, (height, width), self.steps).inner
            if max(height - inner[0], width - inner[1]) < self._step:
                yield View(shown=shown, inner=inner, size=(height, width))

    @property
    def _has_letterbox(self) -> bool:
        return bool(self.frames) and self.steps.fitting == "letterbox"

    def _home(self) -> View | None:
        if self.frames and not self.keeps_size:  # Raise if it has no other size at all.
            with_input_size(self.model, tuple(side - self._step for side in self.outer))
        view = next(self._letterboxes()) if self._has_letterbox else None
        return view if view and view.size != self.outer else None

    @property
    def may_crop(self) -> bool:
        """Return whether the answer is about the whole picture, so that its edges may be left out."""
        return isinstance(self.task, Classification | Embedding) and self.steps.fitting != "letterbox"

    def _may_shrink(self) -> bool:
        """Return whether the task's measure would show what a smaller input costs."""
        if self.keeps_size or not self.outer or self.steps.shrinks:
            return False
        if isinstance(self.task, Segmentation) and not self.frames:
            graph = self.model.graph
            is_one_map = [len(graph.shapes[name]) for name in graph.outputs] == [4]
            return is_one_map and self.task.output not in ("scores last", "numbers")
        return bool(self.frames) or isinstance(self.task, Classification | Embedding | Regression)

    @cached_property
    def smaller(self) -> list[View]:
        """These inputs are smaller than `home`, and show the whole picture. The largest comes first."""
        if not self._may_shrink():
            return []
        if self._has_letterbox:
            largest, *others = self._letterboxes()
            views = [view for view in others if prod(view.inner) >= (1 - _MOST_PADDING) * prod(view.size)]
            views = [view for view in views if view.inner[0] >= _LEAST_SCALE * largest.inner[0]]
        else:
            short, step, views = min(self.outer), self._step, []
            for lost in range(step, int((1 - _LEAST_SCALE) * short) + 1, step):
                size = tuple(side - round(side * lost / short / step) * step for side in self.outer)
                views.append(View(shown=self.outer, inner=size, size=size))  # type: ignore[arg-type]
        return [view for view in views if self._fits(view.size) and self._keeps_outputs(view)]

    def _keeps_outputs(self, view: View) -> bool:
        graph = self.model.graph
        shapes = resized(graph, view.size).shapes
        is_map = isinstance(self.task, Detection | Segmentation)
        return is_map or all(shapes[name] == graph.shapes[name] for name in graph.outputs)

    def cropped(self, view: View, part: float) -> View:
        """Return the view in which a central crop does this part of the shrinking, and resizing the rest."""
        sides = zip(self.outer, view.size, strict=True)
        shown = tuple(
            max(side - 2 * round(side * (1 - (new / side) ** part) / 2), new) for side, new in sides
        )
        return view.model_copy(update={"shown": shown})

    def _pictures(self, view: View, x: Tensor) -> Tensor:
        (top, left), (height, width) = _corner(self.outer, view.shown), view.shown
        x = x[..., top : top + height, left : left + width]
        # A frame is resized with antialiasing, and a model's own input without.
        x = F.interpolate(
            x, view.inner, mode="bilinear" if self.frames else INPUT_MODE, antialias=bool(self.frames)
        )
        if view.inner == view.size:
            return x
        grey = np.full((1, 1, x.shape[1]), LETTERBOX_GREY)
        margin = normalise(grey, self.steps) if self.steps.normalises else grey.T / 255
        padded = torch.from_numpy(margin).to(x).repeat(len(x), 1, *view.size)
        (top, left), (height, width) = _corner(view.size, view.inner), view.inner
        padded[..., top : top + height, left : left + width] = x
        return padded

    def samples_at(self, view: View | None, samples: Samples) -> Samples:
        """Return the samples as the small network gets them. Boxes and masks would no longer fit."""
        if view and isinstance(self.task, Detection | Segmentation):
            samples = samples.unlabelled()
        return changed(samples, partial(self._pictures, view), repr(view)) if view else samples

    def _context_at(self, view: View | None) -> Context:
        context = self.context
        if not view:
            return context
        assert context.data
        model = with_input_size(self.model, view.size)
        data = replace(context.data, train=self.samples_at(view, context.data.train))
        task = task_of(model, None) if isinstance(self.task, Detection) else context.task
        layers = list_layers(model, excluded_names(context.layers))
        return replace(context, model=model, layers=layers, data=data, task=task)

    def finished(self, view: View | None, model: Model) -> Model:
        """Return a network for the small input as the model that the user gets."""
        if not view or self.frames:
            return model
        graph = with_shrinking(model.graph, self.outer, view.shown)
        if isinstance(self.task, Segmentation):
            graph = with_enlarged_output(graph, self.model.graph.shapes[self.model.graph.outputs[0]][2:])
        return with_graph(
            replace(model, preprocessing=self.steps.model_copy(update={"shrinks": True})), graph
        )

    def inputs_at(self, view: View | None, samples: Samples) -> Samples:
        """Return the original's samples as the finished model takes them."""
        return self.samples_at(view, samples) if self.frames else samples

    def task_at(self, view: View | None) -> Task:
        """Return the task that reads a finished model's outputs as answers about the original's input."""
        if not self.frames:
            return self.context.task
        whole = Placement.of(self.frames, self.outer, self.steps).inner
        own = view or View(shown=whole, inner=whole, size=self.outer)  # type: ignore[arg-type]
        source, target = _box(own.size, own.inner), _box(self.outer, own.shown)
        outputs = self.model.graph.shapes[self.model.graph.outputs[0]]
        return self.context_at(view).task.relocated(Relocation(source, own.size, target, self.outer), outputs)


def _corner(size: Shape, part: Shape) -> tuple[int, int]:
    """Return the top and left of a centred part."""
    return (size[0] - part[0]) // 2, (size[1] - part[1]) // 2


def _box(size: Shape, part: Shape) -> tuple[float, float, float, float]:
    top, left = _corner(size, part)
    return left, top, left + part[1], top + part[0]
