"""What an Ultralytics export says of its own preprocessing, as that project's predictors apply it."""

import pytest

from edgepack.models.source_preprocessing import from_onnx_metadata


@pytest.mark.parametrize(
    ("task", "head", "fit", "ours"),
    [
        ("detect", "Detect", "letterbox", "detect"),
        ("detect", "RTDETRDecoder", "stretch", "detect"),
        ("segment", "Segment", "letterbox", "detect"),
        ("semantic", "SemanticSegment", "letterbox", "segment"),
        ("pose", "Pose", "letterbox", "pose"),
        ("obb", "OBB", "letterbox", None),
        ("depth", "Depth", "stretch", None),
        ("classify", "Classify", "crop", None),
    ],
)
def test_each_task_is_fitted_as_ultralytics_does(task, head, fit, ours):
    steps = from_onnx_metadata({"author": "Ultralytics", "task": task, "head": head}, (1, 3, 64, 64))
    assert (steps.fitting, steps.task) == (fit, ours)
