"""Write TFLite_Detection_PostProcess, which ends TensorFlow's SSDs and EfficientDets, in the vocabulary.

It decodes offsets from anchors, suppresses boxes, and gives four outputs: the corners with y first, the
classes, the scores and their count. Rows after the count are zero.
"""

from typing import Any

import numpy as np
import torch
from flatbuffers import flexbuffers
from torch import Tensor

from edgepack.graph import discrete
from edgepack.graph.vocabulary import Unsupported, require
from edgepack.graph.writer import Value
from edgepack.importers.litert.layout import Content, Held, LayoutBuilder
from edgepack.importers.litert.schema import Operator

POST_PROCESS = "TFLite_Detection_PostProcess"


def _options(op: Operator) -> dict[str, Any]:
    """Read only the map's numbers, since a damaged flexbuffer may nest without end."""
    stored = flexbuffers.GetRoot(op.custom_options).AsMap
    require(len(stored) <= 64, "its options are damaged")
    entries = {stored.Keys[at].AsKey: stored.Values[at] for at in range(len(stored))}
    return {key: each.Value for key, each in entries.items() if each.IsNumeric or each.IsBool}


def _corners(b: LayoutBuilder, offsets: Value, anchors: Tensor, options: dict[str, Any]) -> Value:
    divisors = torch.tensor([float(options[f"{part}_scale"]) for part in "yxhw"])
    centres, sizes = anchors[None, :, :2], anchors[None, :, 2:]
    centre = b.emit("add", b.emit("mul", b.slice(offsets, 2, 0, 2), sizes / divisors[:2]), centres)
    half = b.emit("mul", b.emit("exp", b.emit("mul", b.slice(offsets, 2, 2, 4), 1 / divisors[2:])), sizes / 2)
    return b.concat([b.emit("sub", centre, half), b.emit("add", centre, half)], 2)


def post_process(
    b: LayoutBuilder, op: Operator, offsets: Content, given: Content, anchors: Content
) -> list[Held]:
    options = {"detections_per_class": 100, "use_regular_nms": False} | _options(op)
    classes, most = options["num_classes"], options["max_detections"]
    if not isinstance(anchors, Tensor):
        raise Unsupported("its anchors are computed from the input")
    fits = given.ndim == 3 and given.shape[:2] == (1, len(anchors)) and 0 <= given.shape[2] - classes <= 1
    require(fits, f"its scores {list(given.shape)} do not fit {len(anchors)} anchors and {classes} classes")
    require(options["max_classes_per_detection"] == 1, "it gives several classes for a box")
    corners = _corners(b, b.arranged(offsets), anchors, options)
    scores = b.slice(b.arranged(given), 2, -classes, None)
    # LiteRT keeps a score that equals the threshold.
    threshold = float(np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf)))
    limits: dict[str, Any] = {"overlap": float(options["nms_iou_threshold"]), "threshold": threshold}

    def column(rows: Value, at: int) -> Value:
        return b.reshape(b.slice(rows, 1, at, at + 1), (1, -1, 1))

    if options["use_regular_nms"]:
        count = min(most, options["detections_per_class"])
        rows = b.emit("suppress", corners, b.permute(scores, [0, 2, 1]), count=count, **limits)
        places = b.emit("add", b.scale(column(rows, 2), classes), column(rows, 1))
        found = b.emit("gather", b.reshape(scores, (1, -1, 1)), places, axis=1)
        ranked = discrete.where(b, discrete.compare("less", b, places, 0), threshold, found)
        best = discrete.top_indices(b, ranked, 1, min(most, rows.shape[0]))
        best = b.pad(best, [0] * 3, [0, most - best.shape[1], 0], "constant", -1)
        # An index of -1 gathers 0, so each number goes through as one more than it is.
        kinds, boxes = (
            b.emit("sub", b.emit("gather", b.emit("add", column(rows, at), 1), best, axis=1), 1)
            for at in (1, 2)
        )
        kinds, score = b.clamp(kinds, 0, None), b.emit("gather", found, best, axis=1)
    else:
        highest = b.reshape(b.reduce("amax", scores, 2, False), (1, 1, -1))
        boxes = column(b.emit("suppress", corners, highest, count=most, **limits), 2)
        score, kinds = discrete.top(b, b.emit("gather", scores, boxes, axis=1), 2, 1)
    outputs = (
        b.emit("gather", corners, boxes, axis=1),
        b.reshape(kinds, (1, -1)),
        b.reshape(score, (1, -1)),
        b.reduce("sum", discrete.compare("greater_equal", b, boxes, 0), [1, 2], False),
    )
    return list(map(Held.as_it_is, outputs))
