"""Find what a model's outputs mean. A task that is not given is inferred only where no other would fit."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np
import torch

from edgepack.formats.head import Field, Head
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Graph, Shape
from edgepack.graph.ops import run_graph
from edgepack.models.anchors import centred_anchors, variances_of
from edgepack.models.inputs import picture_shape
from edgepack.models.model import Model
from edgepack.models.poses import MOVENET_SHAPES, movenet_head, with_keypoints
from edgepack.models.post_processed import post_processed
from edgepack.models.signs import are_probabilities, are_shares, are_whole, follows, in_order, units_of
from edgepack.util.errors import EdgepackError

_IMAGENET_WIDTHS = (1000, 1001)
_YOLO_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_MOST_CHOSEN_BOXES = 1000
_KEEP_THE_RANGE = ("reshape", "permute", "dropout", "resize", "quantise", "dequantise")
_WANTED = {
    "classify": "one output of shape [1, classes]",
    "segment": "a first output of shape [1, classes, height, width], or a map of class numbers",
    "detect": "a YOLO's or an SSD's outputs, in a shape that shows which; name the head with --task yolov5, "
    "yolov8, yolov10, yolox or ssd",
    "pose": "a first output of shape [1, 4 + classes + keypoints' numbers, boxes] or [1, boxes, 6 + those], "
    "or MoveNet's [1, 1, 17, 3] or [1, 6, 56]",
    "yolov5": "a first output of shape [1, boxes, 5 + classes]",
    "yolov8": "a first output of shape [1, 4 + classes, boxes]",
    "yolov10": "a first output of shape [1, boxes, 6]",
    "yolox": "a first output of shape [1, cells, 5 + classes], with the cells of strides 8, 16 and 32",
    "ssd": "outputs of shapes [1, boxes, 1 + classes] and [1, boxes, 4], or boxes, labels and scores",
}


def find_head(model: Model) -> Head | None:
    """Return where the outputs hold classes, boxes or a class map, or None for any other task.

    Raise if the outputs do not fit the task that is given.
    """
    task = model.preprocessing and model.preprocessing.task
    shape = picture_shape(model) if len(model.input_shapes) == 1 else None
    if task in ("none", "regress", "embed", "image") or shape is None or shape[0] != 1:
        return None
    outputs = _Outputs(model, shape)
    if not task:
        with suppress(EdgepackError):
            return outputs.inferred()
        return None
    if head := getattr(outputs, task)():
        return head
    named = f" for {len(outputs.names)} named classes" if outputs.names else ""
    raise EdgepackError(
        f"{model.name} gives {', '.join(str(list(shape)) for shape in outputs.shapes)}{named}, and the task "
        f"{task} takes {_WANTED[task]}; correct --task or --classes"
    )


def head_of_one(model: Model) -> Head | None:
    """Return the head for one picture, whatever the batch size that the model was made for."""
    if len(model.input_shapes) == 1 and model.input_shapes[0][:1] > (1,):
        model = replace(model, input_shapes=[(1, *model.input_shapes[0][1:])])
    return find_head(model)


def as_movenet(model: Model) -> Model:
    """Return a MoveNet with its task and the letterbox that it is made for, or any other model as it is."""
    steps, graph = model.preprocessing or Preprocessing(), model.graph
    if steps.task or graph.shapes[graph.outputs[0]] not in MOVENET_SHAPES:
        return model
    if not ((head := find_head(model)) and head.keypoints):
        return model
    return replace(model, preprocessing=steps.model_copy(update={"task": "pose", "fit": "letterbox"}))


def last_operator(graph: Graph) -> str | None:
    """Return the name of the operator that gives the first output its range of values."""
    node = graph.producers.get(graph.outputs[0])
    while node and node.op in _KEEP_THE_RANGE:
        node = graph.producers.get(node.inputs[0])
    return node.op if node else None


class _Outputs:
    """This has a method for each task, which returns the head, or None if the shapes do not fit the task."""

    def __init__(self, model: Model, picture: Shape) -> None:
        self._model, self._graph, self._size = model, model.graph, (picture[3], picture[2])
        self.shapes = [self._graph.shapes[name] for name in self._graph.outputs]
        self._steps = model.preprocessing or Preprocessing()
        self.names = self._steps.classes or ()

    @cached_property
    def _sample(self) -> list[np.ndarray]:
        """Return the outputs for noise. They show the units, and whether a head is decoded."""
        noise = torch.rand(self._model.input_shapes[0], generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            return [output.squeeze(0).numpy() for output in run_graph(self._graph, noise)]

    def _strides(self, cells: int, anchors: int) -> tuple[int, ...]:
        """Return the strides of the YOLO with this many boxes and anchors to a cell, or () if none has."""
        for strides in _YOLO_STRIDES:
            if cells == anchors * sum(prod(-(-side // stride) for side in self._size) for stride in strides):
                return strides
        return ()

    def _are_cells(self, count: int, other: int) -> bool:
        """Return whether a YOLO's axis of length `count`, and not that of length `other`, is its cells."""
        return (bool(self._strides(count, 1)), count) > (bool(self._strides(other, 1)), other)

    @property
    def _mask_parts(self) -> int:
        """Return how many mask coefficients end each box of an instance segmenter, and 0 for other models."""
        if list(map(len, self.shapes)) != [3, 4] or self.shapes[1][0] != 1:
            return 0
        (_, rows, columns), count = self.shapes[0], self.shapes[1][1]
        return count if columns == 6 + count or (rows > 4 + count and self._strides(columns, 1)) else 0

    def _fits(self, classes: int) -> bool:
        return classes >= 1 and len(self.names) in (0, classes)

    def inferred(self) -> Head | None:
        """Return the head if it is certain. Only names tell embeddings from classes, and poses from boxes."""
        if len(self.shapes) > 1:
            return None
        if head := self._movenet():
            return head
        if head := self.classify():
            is_plain = self.names or head.classes in _IMAGENET_WIDTHS
            return head if is_plain or last_operator(self._graph) in ("softmax", "log_softmax") else None
        (shape,), count = self.shapes, len(self.names)
        if count > 1 and len(shape) == 4 and shape[1] == count:
            return self.segment()
        if count and len(shape) == 3 and shape[1] == 4 + count and self._strides(shape[2], 1):
            return self.yolov8()
        if count and len(shape) == 3 and shape[2] == 5 + count and self._strides(shape[1], 3):
            return self.yolov5()
        return None

    def classify(self) -> Head | None:
        shape, count = self.shapes[0], prod(self.shapes[0])
        if count == 1 and self._steps.task and len(self.names) <= 2:
            names, scores = self.names[-1:], Field(0, 0, 1, 1)
            is_probability = last_operator(self._graph) == "sigmoid"
            return Head(
                "classify", 1, 1, names, scores, activation="as_given" if is_probability else "sigmoid"
            )
        if count < 2 or count not in shape or not self._fits(count):
            return None
        is_final = last_operator(self._graph) in ("softmax", "sigmoid")
        scores = Field(0, 0, count, 1)
        return Head(
            "classify", 1, count, self.names, scores, activation="as_given" if is_final else "softmax"
        )

    def segment(self) -> Head | None:
        if self._mask_parts:
            return self.detect()
        shape = self.shapes[0]
        if len(shape) not in (3, 4) or shape[0] != 1:
            return None
        classes, height, width = shape[-3:]
        is_last = len(shape) == 4 and self._model.input_shapes[0][1] not in (1, 3) and width < classes
        if is_last:
            height, width, classes = shape[1:]
        cells, plain = height * width, Field(0, 0, 1, 0)
        if classes > 1:
            scores = Field(0, 0, classes, 1) if is_last else Field(0, 0, 1, cells)
            return (
                Head("segment", cells, classes, self.names, scores, map_width=width)
                if self._fits(classes)
                else None
            )
        is_probability = last_operator(self._graph) == "sigmoid"
        if not is_probability and are_whole(self._sample[0]):
            return Head("segment", cells, len(self.names) or 256, self.names, index=plain, map_width=width)
        if len(self.names) > 2:
            return None
        names = ("background", *self.names)[-2:] if self.names else ()
        return Head(
            "segment",
            cells,
            2,
            names,
            plain,
            activation="threshold",
            threshold=0.5 if is_probability else 0.0,
            map_width=width,
        )

    def detect(self) -> Head | None:
        if self._steps.anchors:
            return self._anchored()
        if head := self._chosen_boxes() or self._movenet():
            return head
        if len(self.shapes) == 2 and all(len(shape) == 3 for shape in self.shapes):
            return self.ssd()
        if extra := self._mask_parts:
            return self.yolov10(extra) or self.yolov8(extra)
        # The other outputs of a YOLOv5 are its raw maps.
        if len(self.shapes[0]) != 3 or any(len(shape) != 5 for shape in self.shapes[1:]):
            return None
        (_, rows, columns), count = self.shapes[0], len(self.names)
        if columns == 6 and rows <= _MOST_CHOSEN_BOXES and not self._strides(rows, 3):
            with suppress(EdgepackError):
                return self.yolov10()
        if columns == 5 + count if count else self._strides(rows, 3):
            return self.yolov5()
        return self.yolov8() if count or rows < columns else None

    def yolov5(self) -> Head | None:
        if len(self.shapes[0]) != 3 or self.shapes[0][0] != 1 or not self._fits(self.shapes[0][2] - 5):
            return None
        _, cells, parts = self.shapes[0]
        boxes, presence, scores = (Field(0, start, parts, 1) for start in (0, 4, 5))
        units = self._yolo_units(self._sample[0])
        return Head(
            "detect", cells, parts - 5, self.names, scores, None, boxes, presence, centred=True, units=units
        )

    def yolox(self) -> Head | None:
        """Return a YOLOX head. An undecoded box is offsets from its cell and log sizes, in strides."""
        shape = self.shapes[0]
        if len(shape) != 3 or not (strides := self._strides(shape[1], 1)) or not self._fits(shape[2] - 5):
            return None
        _, cells, parts = shape
        width, height = self._size
        grid = np.array(
            [
                (x, y, step, step)
                for step in strides
                for y in range(0, height, step)
                for x in range(0, width, step)
            ]
        )
        if follows(self._sample[0][:, 0], grid[:, 0]):
            return self.yolov5()
        self._require(are_probabilities(self._sample[0][:, 4:]), "scores are not between 0 and 1")
        boxes, presence, scores = (Field(0, start, parts, 1) for start in (0, 4, 5))
        return Head(
            *("detect", cells, parts - 5, self.names, scores, None, boxes, presence),
            centred=True,
            anchors=tuple(grid.ravel().astype(float).tolist()),
            variances=(1, 1, 1, 1),
        )

    def yolov8(self, extra: int = 0) -> Head | None:
        """Return a YOLOv8 head, in which `extra` numbers follow the scores of each box."""
        extra = extra or self._mask_parts
        if len(self.shapes[0]) != 3 or self.shapes[0][0] != 1:
            return None
        _, rows, columns = self.shapes[0]
        in_rows = rows != 4 + len(self.names) + extra if self.names else self._are_cells(rows, columns)
        cells, parts = (rows, columns) if in_rows else (columns, rows)
        if not self._fits(classes := parts - 4 - extra):
            return None
        strides = (parts, 1) if in_rows else (1, cells)
        boxes, scores = (Field(0, part * strides[1], *strides) for part in (0, 4))
        units = self._yolo_units((self._sample[0] if in_rows else self._sample[0].T)[:, : 4 + classes])
        return Head("detect", cells, classes, self.names, scores, None, boxes, centred=True, units=units)

    def yolov10(self, extra: int = 0) -> Head | None:
        """Return an end-to-end head with `extra` numbers after each class. RT-DETR's boxes are centred."""
        parts = 6 + (extra or self._mask_parts)
        if len(self.shapes[0]) != 3 or self.shapes[0][::2] != (1, parts):
            return None
        rows = self._sample[0]
        self._require(are_whole(rows[:, 5]), "rows have no class's number after the score")
        boxes, scores, index = (Field(0, start, parts, 1) for start in (0, 4, 5))
        return Head(
            *("detect", len(rows), 1, self.names, scores, index, boxes),
            centred=are_probabilities(rows[:, :4]) and in_order(rows[:, :4]) < 0.9,
            units=self._units(rows[:, :4]),
            end_to_end=True,
        )

    def pose(self) -> Head | None:
        """Return MoveNet's head, or a YOLO's in which keypoints follow each box."""
        if (head := self._movenet()) or len(self.shapes[0]) != 3:
            return head
        (_, rows, columns), stated = self.shapes[0], self._steps.keypoint_shape
        if columns >= 8 and not self._strides(columns, 1) and are_whole(self._sample[0][:, 5]):
            head = self.yolov10(extra := columns - 6)
        else:
            parts = columns if self._are_cells(rows, columns) else rows
            # With neither names nor a shape, it has one class.
            extra = prod(stated) if stated else parts - 4 - (len(self.names) or 1)
            head = self.yolov8(extra) if extra >= 2 else None
        return head and with_keypoints(head, extra, stated, self._sample[0], self._size)

    def _movenet(self) -> Head | None:
        is_one = len(self.shapes) == 1 and self._fits(1)
        return (
            movenet_head(self.shapes[0], lambda: self._sample[0], self.names, self._size) if is_one else None
        )

    def ssd(self) -> Head | None:
        if self._steps.anchors:
            return self._anchored()
        if head := self._chosen_boxes():
            return head
        if len(self.shapes) != 2 or {shape[:-1] for shape in self.shapes} != {(1, *self.shapes[0][1:2])}:
            return None
        # With three classes both outputs are four wide.
        placed = [at for at, shape in enumerate(self.shapes) if shape[2] == 4]
        placed.sort(key=lambda at: (are_shares(self._sample[at]), -in_order(self._sample[at])))
        if not placed:
            return None
        at = placed[0]
        _, cells, classes = self.shapes[1 - at]
        names = self._with_background(classes)
        if classes < 2 or len(names) not in (0, classes):
            return None
        boxes, scores = self._sample[at], self._sample[1 - at]
        if in_order(boxes) < 0.9:
            raise EdgepackError(
                f"{self._model.name}'s boxes are not corners, but perhaps offsets from anchors; "
                f"give its {cells} anchors with --anchors, or correct --task"
            )
        return Head(
            *("detect", cells, classes, names, Field(1 - at, 0, classes, 1), None, Field(at, 0, 4, 1)),
            first_class=1,
            activation="as_given" if are_probabilities(scores) else "softmax",
            units=self._units(boxes),
        )

    def _with_background(self, classes: int) -> tuple[str, ...]:
        return ("background", *self.names) if self.names and len(self.names) == classes - 1 else self.names

    def _anchored(self) -> Head | None:
        """Return the head of an SSD whose offsets and scores have a row, or a column, for every anchor."""
        if len(self.shapes) != 2:
            return None
        name, steps, anchors = self._model.name, self._steps, centred_anchors(self._steps)
        cells = len(anchors)
        if not all(cells in shape and sum(size > 1 for size in shape) <= 2 for shape in self.shapes):
            raise EdgepackError(
                f"there are {cells} anchors, and {name} gives {list(self.shapes[0])} and "
                f"{list(self.shapes[1])}; give the anchors of this model, at this input size"
            )
        fields, rows = [], []
        for output, (shape, sample) in enumerate(zip(self.shapes, self._sample, strict=True)):
            parts = prod(shape) // cells
            in_rows = shape[-1] == parts
            fields.append(Field(output, 0, parts, 1) if in_rows else Field(output, 0, 1, cells))
            rows.append(sample.reshape(cells, parts) if in_rows else sample.reshape(parts, cells).T)
        if (at := self._offsets_among(rows)) is None:
            return None
        first_class, classes = int(steps.scores != "sigmoid-no-background"), rows[1 - at].shape[1]
        names = self._with_background(classes) if first_class else self.names
        if classes <= first_class or len(names) not in (0, classes):
            return None
        if any(follows(column, anchors[:, 0]) for column in rows[at].T[:2]):
            raise EdgepackError(f"{name}'s boxes are decoded already; drop --anchors")
        is_final = are_probabilities(rows[1 - at])
        if not is_final and not steps.scores:
            raise EdgepackError(
                f"{name} gives logits, which do not show how it was trained; give --scores softmax (the "
                "first SSD, and torchvision's), sigmoid (most of TensorFlow's) or sigmoid-no-background"
            )
        return Head(
            *("detect", cells, classes, names, fields[1 - at], None, fields[at]),
            first_class=first_class,
            activation="as_given" if is_final else "softmax" if steps.scores == "softmax" else "sigmoid",
            centred=True,
            units=self._units(anchors),
            anchors=tuple(anchors.ravel().tolist()),
            variances=variances_of(steps),
            y_first=steps.offsets == "yxhw",
        )

    def _offsets_among(self, rows: list[np.ndarray]) -> int | None:
        """Return which output holds the offsets. With four scores for an anchor, both have one shape."""
        placed = [at for at in (0, 1) if rows[at].shape[1] == 4]
        if len(placed) < 2:
            return placed[0] if placed else None
        for are_scores in (
            [are_probabilities(each) for each in rows],
            [bool(re.search("score|conf|logit|cls|class", name.lower())) for name in self._graph.outputs],
        ):
            if sum(are_scores) == 1:
                return are_scores.index(False)
        raise EdgepackError(
            f"both of {self._model.name}'s outputs are four wide, so its offsets cannot be told from its "
            "logits; end those in their softmax or sigmoid, or name that output `scores` in an ONNX file"
        )

    def _chosen_boxes(self) -> Head | None:
        """Return the head after a model's own suppression: corners, then classes and scores in any order."""
        if len(self.shapes) == 4:
            return post_processed(self._graph, self.names, self._size)
        if len(self.shapes) != 3 or self.shapes[0][-1:] != (4,):
            return None
        cells = prod(self.shapes[0]) // 4
        if prod(self.shapes[1]) != cells or prod(self.shapes[2]) != cells:
            return None
        numbered = [at for at in (1, 2) if are_whole(self._sample[at])]
        if len(numbered) != 1:
            raise EdgepackError(
                f"{self._model.name} finds nothing in noise, so its outputs cannot be told apart; "
                "end it before its suppression with --outputs, or give --task none"
            )
        index, scores = (Field(at, 0, 1, 1) for at in (numbered[0], 3 - numbered[0]))
        boxes = self._sample[0].reshape(-1, 4)[self._sample[scores.output].ravel() > 0]
        self._require(len(boxes) > 0 and in_order(boxes) >= 0.9, "boxes are not corners")
        return Head(
            "detect", cells, 1, self.names, scores, index, Field(0, 0, 4, 1), units=self._units(boxes)
        )

    def _yolo_units(self, rows: np.ndarray) -> tuple[float, float]:
        self._require(np.mean(rows[:, 2:4] >= 0) >= 0.9, "boxes are not centres and sizes")
        self._require(are_probabilities(rows[:, 4:]), "scores are not between 0 and 1")
        return self._units(rows[:, :4])

    def _units(self, boxes: np.ndarray) -> tuple[float, float]:
        return units_of(boxes, self._size)

    def _require(self, holds: bool | np.bool_, fault: str) -> None:
        if not holds:
            raise EdgepackError(
                f"{self._model.name}'s {fault}, so they are not what the task's head gives; decode them in "
                "the model's forward, or correct --task"
            )
