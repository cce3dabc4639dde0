"""Detectors' heads become one call for each map, and give PyTorch's outputs."""

import pytest
import torch

import edgepack
from edgepack.compiler.verify import verify
from edgepack.graph.counts import total_macs
from edgepack.graph.integer.form import layer_precisions
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from tests.compiler.detectors import SHAPE, Gfl, Ssd, Yolo, Yolov5, Yolox, joined
from tests.kernels.harness import Branches, Built, Lambda, in_int8

slow = pytest.mark.slow
HEADS = {
    "v11": Yolo,
    "v8": lambda: Yolo("v8", levels=2),
    "v26": lambda: Yolo("v11", bins=1, levels=2),
    "pose": lambda: Yolo("pose", 1, 3, levels=2),
    "masks": lambda: Yolo("masks", bins=3, levels=2),
    "v5": lambda: Yolov5(levels=2),
    "yolox": lambda: Yolox(levels=2),
    "yolox decoded": lambda: Yolox(True, levels=2),
    "ssd": lambda: Ssd(levels=2),
    **{form: lambda form=form: Gfl(form, levels=2) for form in ("linear", "matmul", "sum")},
}


def checked(board, module, inputs, in_halves=False):
    built = Built(board, module, [x.shape for x in inputs])
    for threads in (1, 3):
        result = built.run(inputs, threads)
        verify(built.model, [x.numpy() for x in inputs], result.outputs, result.trace, in_halves)
    return built.kernels


def left_over(kernels):
    return [name for name in kernels if name.startswith(("generic", "nhwc_to_nchw", "gather", "widen"))]


@pytest.mark.parametrize(
    ("board", "names"),
    [
        ("host", list(HEADS)),
        ("pi4", ["v11", "v5"]),
        ("odroid", ["pose", "yolox"]),
        *(pytest.param(board, list(HEADS), marks=slow) for board in ("pi4", "odroid")),
    ],
)
def test_a_head_is_decoded_in_one_pass(board, names):
    kernels = checked(board, Branches([HEADS[name]() for name in names]), [torch.randn(SHAPE) for _ in names])
    assert not left_over(kernels)
    assert kernels.count("decode") == 4 * ("ssd" in names)  # Only its last layers are not 1x1.


@pytest.mark.parametrize("board", ["host", "pi4", pytest.param("odroid", marks=slow)])
def test_an_int8_head_is_decoded_in_its_last_layers(board):
    x = torch.randn(SHAPE)
    kernels = checked(board, in_int8(HEADS["v8"](), [x], keep_float=["dfl"]), [x])
    assert not left_over(kernels) and sum(name.endswith("+decode") for name in kernels) == 4


def test_a_head_of_halves_is_decoded_in_its_last_layers():
    x = torch.randn(SHAPE)
    module = edgepack.compress(HEADS["v8"]().eval(), "fp16", example_input=x, plain=True)
    kernels = checked("pi5", module, [x], in_halves=True)
    assert not left_over(kernels) and sum(name.endswith("+decode") for name in kernels) == 4


def test_levels_that_are_joined_in_int8_keep_their_bits():
    def quantised(x, ssd):
        return torch.ops.edgepack.quantise(ssd(x)[0], 0.05, 3)

    x = torch.randn(SHAPE)
    module = in_int8(Lambda(quantised, Ssd(kernel=1, levels=2)), [x])
    built = Built("host", module, [SHAPE])
    assert torch.equal(torch.tensor(built.run([x]).outputs[0]), module(x).detach())
    assert not left_over(built.kernels)


def test_what_has_no_formula_is_left_to_the_other_kernels():
    def maps(x):
        return [x, x[:, :, ::2, ::3]]

    functions = [
        lambda x: joined(maps(x)).softmax(1),
        lambda x: joined(maps(x)).softmax(2) * 2,
        lambda x: joined(maps(x))[:, :, 3:].sigmoid(),
        lambda x: (y := joined(maps(x)))[:, :, 1:] * y[:, :, :-1],
        lambda x: torch.cat([joined(maps(x)), joined(maps(x.relu()))], 1).view(2, 5, -1).sum(0),
        lambda x: joined(maps(x)) * joined(maps(x.relu())),
        lambda x: torch.cat([each.transpose(2, 3).flatten(2) for each in maps(x)], 2),
        lambda x: torch.cat([y := joined(maps(x)), y], 1) + torch.arange(10.0)[:, None],
        lambda x: (joined(maps(x)).softmax(1) * torch.arange(5.0)[:, None])[:, 1:].sum(1),
    ]
    checked("host", Branches(map(Lambda, functions)), [torch.randn(1, 5, 4, 6) for _ in functions])


def test_an_end_to_end_head_is_decoded_up_to_its_choice():
    kernels = checked("host", Yolo("end to end", bins=1, levels=2), [torch.randn(SHAPE)])
    assert left_over(kernels) == ["generic_amax", "generic_concat"]


def test_the_expectation_stays_in_float32_and_keeps_its_macs():
    small = edgepack.compress(Yolo().eval(), "int8", example_input=torch.randn(SHAPE), plain=True)
    graph = Model(small, [SHAPE]).graph
    precisions = layer_precisions(graph)
    assert precisions.pop("dfl") == "float32" and set(precisions.values()) == {"int8"}
    steps = LatencyModel.load("pi4").lower(graph).steps
    assert sum(step.macs for step in steps) == total_macs(graph)
