"""A graph that is worked out for another size computes what its own module does at that size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.ops import run_graph
from edgepack.graph.resizing import resized
from edgepack.models.model import Model
from edgepack.models.resizing import with_input_size
from edgepack.models.sources import open_model
from edgepack.tasks.task import tensors_of
from tests.compiler.detectors import Gfl, Ssd, Yolo, Yolov5, Yolox, cells
from tests.models import onnx_files

SHAPE = (1, 3, 96, 96)


class Through(nn.Module):
    """Two strided layers, whose maps go to a function."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 4, 4)
        self.function, self.places = function, nn.Parameter(torch.randn(1, 8, 12, 12))

    def forward(self, x):
        return self.function(self, x, near := self.first(x), self.second(near))


def attention(_, _x, _near, far):
    q, k, v = far.reshape(1, 2, 4, -1).split([1, 1, 2], 2)
    return (v @ (q.mT @ k).softmax(3).mT).reshape(1, 4, *far.shape[2:])


def pyramid(_, x, near, far):
    pooled = F.interpolate(far.mean((2, 3), keepdim=True), far.shape[2:], mode="bilinear")
    gated = far * F.adaptive_avg_pool2d(far, 1).expand_as(far)
    both = F.interpolate(torch.cat([gated, pooled], 1), near.shape[2:], mode="bilinear", align_corners=True)
    return F.interpolate(both[:, :8] + near, x.shape[2:], mode="bilinear")


def best_cells(_, _x, _near, far):
    rows = torch.cat([cells(far)[None], far.flatten(2)], 1).mT
    return rows.gather(1, rows[..., 2:3].topk(5, 1).indices.expand(-1, -1, 10))


NETWORKS = {
    **{f"yolo {form}": lambda form=form: Yolo(form) for form in ("v8", "v11", "masks", "pose", "end to end")},
    "yolov5": Yolov5,
    "yolox": Yolox,
    "decoded yolox": lambda: Yolox(decodes=True),
    "gfl": lambda: Gfl("linear"),
    "ssd": Ssd,
    "attention": lambda: Through(attention),
    "pyramid": lambda: Through(pyramid),
    "top k": lambda: Through(best_cells),
    "global pool": lambda: Through(lambda _, x, near, far: F.avg_pool2d(far, far.shape[2:]).flatten(1)),
    "focus": lambda: Through(lambda _, x, near, far: near[:, :3] + x[..., 1::2, ::2]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_graph_at_another_size_is_its_module_at_that_size(name):
    torch.manual_seed(0)
    module = NETWORKS[name]().eval()
    graph = Model(module, [SHAPE]).graph
    for size in ((64, 128), (160, 32)):
        x, other = torch.randn(1, 3, *size), resized(graph, size)
        with torch.no_grad():
            found = run_graph(other, x)
            torch.testing.assert_close(found, tensors_of(module(x)), rtol=1e-4, atol=1e-3)
        assert [other.shapes[each] for each in other.outputs] == [each.shape for each in found]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x, near, far: far + self.places, "learnt or computed for each place"),
        (
            lambda _, x, near, far: far.flatten(2)[:, :2] + cells(far) / 12,
            "learnt or computed for each place",
        ),
        (lambda _, x, near, far: far.sum((2, 3)) / 144, "divide by its old size"),
        (lambda _, x, near, far: far.reshape(1, 8, 3, 4, 12), "a fixed number of parts"),
        (lambda _, x, near, far: far[:, :, :6], "a fixed part of a map"),
        (lambda _, x, near, far: F.interpolate(far, (17, 17)), "resizes to a fixed 17x17"),
        (lambda _, x, near, far: F.linear(far.flatten(1), torch.ones(2, 1152)), "a weight for each place"),
    ],
)
def test_what_could_mean_two_things_is_refused_with_how_to_export(function, reason):
    with pytest.raises(EdgepackError, match=f"96x96.*128x64.*{reason}.*export it again.*imgsz=64,128"):
        with_input_size(Model(Through(function).eval(), [SHAPE]), (64, 128))


def test_boxes_in_shares_of_the_old_size_are_refused():
    class Shares(Yolo):
        def decode(self, *parts):
            rows = super().decode(*parts)
            return torch.cat([rows[:, :4] / 96, rows[:, 4:]], 1)

    model = Model(Shares().eval(), [SHAPE], preprocessing=Preprocessing(task="yolov8"))
    with pytest.raises(EdgepackError, match="divides its boxes by its old size"):
        with_input_size(model, (64, 96))


def static_export(path, height, width):
    """A head with its grid and its reshape written in, and channels last, as TensorFlow's exports have."""
    from onnx.helper import make_node

    rows, columns = height // 8, width // 8
    grid = np.stack(np.meshgrid(np.arange(columns), np.arange(rows))).reshape(1, 2, -1)
    stored = {
        "w": onnx_files.noise(2, 3, 8, 8),
        "flat": np.array([1, 2, rows * columns]),
        "grid": (8 * grid + 4).astype(np.float32),
    }
    nodes = [
        make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
        make_node("Conv", ["planes", "w"], ["map"], strides=[8, 8]),
        make_node("Reshape", ["map", "flat"], ["cells"]),
        make_node("Add", ["cells", "grid"], ["y"]),
    ]
    inputs = {"x": onnx_files.noise(1, height, width, 3)}
    onnx_files.write(path, nodes, inputs, stored=stored)
    return inputs


def test_shape_gives_a_static_onnx_file_the_outputs_of_an_export_at_that_size(tmp_path):
    static_export(tmp_path / "square.onnx", 32, 32)
    inputs = static_export(tmp_path / "wide.onnx", 24, 48)
    module = edgepack.load(tmp_path / "square.onnx", shape="1,24,48,3")
    (wanted,) = onnx_files.expected(tmp_path / "wide.onnx", inputs)
    np.testing.assert_allclose(module(torch.from_numpy(inputs["x"])).detach(), wanted, rtol=1e-4, atol=1e-3)


def test_a_resized_detector_is_still_decoded_and_sifted_in_its_last_layers(tmp_path):
    steps = Preprocessing(mean=(0,), std=(1,), task="yolov8")
    edgepack.save(Model(Yolo(levels=2).eval(), [SHAPE], preprocessing=steps), tmp_path / "square.epk")
    model = open_model(tmp_path / "square.epk", shape=(1, 3, 48, 80))
    manifest = edgepack.build(model, "host", tmp_path / "out", library=False).manifest
    assert manifest.sifts and all("decode" in call.kernel for call in manifest.kernels[-1:])
