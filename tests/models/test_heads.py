"""Comparisons, indexing, suppression and recurrent layers: against ONNX Runtime and PyTorch, and built."""

import numpy as np
import pytest
import torch
from onnx import TensorProto
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.compiler.verify import verify
from edgepack.graph.ops import run_graph
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from tests.kernels.harness import BOARDS, Built
from tests.models.networks import Net, assert_same, outputs_of
from tests.models.onnx_files import expected, graph_of, node, noise, write

pytestmark = pytest.mark.filterwarnings("ignore")

# Halves, so that there are ties and halfway cases.
X = (noise(2, 5, 4, 6) * 4).round() / 2
NUMBERS = {"zero": np.float32(0), "one": np.float32(1), "three": np.array([3]), "seven": np.array(7)}


def outputs_named(nodes):
    return [name for each in nodes for name in each.output if name and not name.startswith("_")]


def comparisons():
    nodes = [
        node(op, ["x", "row"], [op]) for op in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")
    ]
    nodes += [node(op, ["Greater", "_positive"], [op]) for op in ("And", "Or", "Xor")]
    nodes += [node(op, ["x"], [op]) for op in ("Floor", "Ceil", "Round", "Sign", "IsNaN")]
    nodes += [
        node("Greater", ["x", "zero"], ["_positive"]),
        node("Not", ["Xor"], ["Not"]),
        node("Where", ["Less", "x", "row"], ["Where"]),
        node("Where", ["mask", "one", "x"], ["masked"]),
        node("Cast", ["x"], ["truths"], to=TensorProto.BOOL),
        node("Mul", ["x", "many"], ["_large"]),
        node("Cast", ["_large"], ["whole"], to=TensorProto.INT64),
        node("Div", ["whole", "divisor"], ["Div"]),
        node("Mod", ["whole", "divisor"], ["Mod"]),
        node("Mod", ["whole", "seven"], ["fmod"], fmod=1),
    ]
    stored = {"row": X[0, 0, 0], "mask": X[0, :, :1] > 0, "many": np.float32(41), "divisor": np.array(-41)}
    return nodes, {"x": X}, stored


def choices():
    nodes = [
        node("ArgMax", ["x"], ["channel"], axis=1),
        node("ArgMax", ["x"], ["last"], axis=-2, keepdims=0, select_last_index=1),
        node("ArgMin", ["x"], ["least"], axis=3, keepdims=0),
        node("TopK", ["x", "three"], ["best", "best_at"], axis=1),
        node("TopK", ["x", "three"], ["worst", "worst_at"], largest=0),
        node("GatherElements", ["x", "worst_at"], ["elements"], axis=3),
        node("Sub", ["least", "three"], ["_signed"]),
        node("Gather", ["table", "_signed"], ["rows"]),
        node("Gather", ["x", "_signed"], ["columns"], axis=2),
        node("GatherND", ["x", "points"], ["scattered"]),
        node("GatherND", ["x", "pairs"], ["batched"], batch_dims=1),
        node("ScatterND", ["x", "points", "values"], ["dotted"]),
        node("ScatterND", ["x", "block", "planes"], ["patched"]),
        node("ScatterElements", ["x", "along", "few"], ["sprinkled"], axis=2),
    ]
    stored = {
        "table": noise(6, 3),
        "points": np.array([[0, 1, 2], [1, -1, 0], [1, 1, 3]]),
        "pairs": np.array([[[4, 1]], [[0, 3]]]),
        "values": noise(3, 6),
        "block": np.array([[[0, 3], [0, 1]], [[1, 3], [1, 1]]]),
        "planes": noise(2, 2, 4, 6),
        "along": np.array([3, 0, -2, 1]).reshape(1, 2, 1, 2),
        "few": noise(1, 2, 1, 2),
    }
    return nodes, {"x": X}, stored


def branches():
    def branch(op):
        return graph_of([node(op, ["_twice", "one"], [op])], {}, [op])

    nodes = [
        node("Shape", ["x"], ["_shape"], start=-1),
        *(node(op, ["_shape", "three"], [f"_{op}"]) for op in ("Greater", "Less")),
        node("Add", ["x", "x"], ["_twice"]),
        *(
            node("If", [f"_{op}"], [f"if_{op}"], then_branch=branch("Add"), else_branch=branch("Sub"))
            for op in ("Greater", "Less")
        ),
    ]
    return nodes, {"x": X}, {}


def recurrences():
    nodes, stored = [], {}
    cases = [
        ("LSTM", 4, {"direction": "bidirectional"}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"direction": "reverse"}),
        ("RNN", 1, {"activations": ["Relu"]}),
    ]
    for n, (op, gates, attrs) in enumerate(cases):
        ways = 1 + (op == "LSTM")
        shapes = {f"w{n}": (ways, gates * 5, 6), f"r{n}": (ways, gates * 5, 5), f"b{n}": (ways, gates * 10)}
        stored |= {name: noise(*shape, seed=i + n) / 2 for i, (name, shape) in enumerate(shapes.items())}
        state = {0: ["h", "c"], 1: ["g"]}.get(n, [])
        results = [f"{part}{n}" for part in ("y", "last_h", "last_c")][: 1 + ways]
        nodes.append(node(op, ["x", *shapes, "", *state], results, hidden_size=5, **attrs))
    inputs = {"x": noise(3, 2, 6), "h": noise(2, 2, 5), "c": noise(2, 2, 5, seed=1), "g": noise(1, 2, 5)}
    return nodes, inputs, stored


def suppressions():
    limits = ["most", "overlap", "least"]
    nodes = [
        node("NonMaxSuppression", ["boxes", "scores", *limits], ["kept"]),
        node("Abs", ["boxes"], ["_sized"]),
        node("NonMaxSuppression", ["_sized", "scores", "all", "overlap"], ["centred"], center_point_box=1),
        node("Gather", ["kept", "two"], ["_box"], axis=1),
        node("Gather", ["boxes", "first"], ["_first"]),
        node("Gather", ["_first", "_box"], ["found"]),
    ]
    stored = {"most": np.array([6]), "overlap": np.float32([0.2]), "least": np.float32([0.9])}
    stored |= {"all": np.array([2**63 - 1]), "two": np.array(2), "first": np.array(0)}
    return nodes, {"boxes": noise(2, 30, 4), "scores": noise(2, 3, 30, seed=1)}, stored


ONNX_CASES = [comparisons, choices, branches, recurrences, suppressions]


def opened(case, folder):
    """The model, its inputs, and ONNX Runtime's outputs, filled up as ours are."""
    nodes, inputs, stored = case()
    path = write(folder / "m.onnx", nodes, inputs, outputs_named(nodes), NUMBERS | stored)
    model, wanted = open_model(path), {}
    for name, y in zip(outputs_named(nodes), expected(path, inputs), strict=True):
        if case is suppressions:
            missing = model.graph.shapes[name][0] - len(y)
            assert missing > 0 < len(y)
            y = np.pad(y, [(0, missing), (0, 0)], constant_values=0 if name == "found" else -1)
        wanted[name] = torch.tensor(y).float()
    return model, list(map(torch.tensor, inputs.values())), wanted


@pytest.mark.parametrize("case", ONNX_CASES)
def test_onnx_operators_match_onnx_runtime_also_through_an_epk(case, tmp_path):
    model, inputs, wanted = opened(case, tmp_path)
    edgepack.save(model, tmp_path / "m.epk")
    for each in (model, open_model(tmp_path / "m.epk")):
        assert each.graph.inputs == list(case()[1])
        torch.testing.assert_close(dict(zip(each.graph.outputs, each.module(*inputs), strict=True)), wanted)


QUICK = [(comparisons, "odroid"), (choices, "pi4"), (recurrences, "host"), (suppressions, "odroid")]


@pytest.mark.parametrize(
    ("case", "board"),
    [
        pytest.param(case, board, marks=[] if (case, board) in QUICK else pytest.mark.slow)
        for case, _ in QUICK
        for board in BOARDS
    ],
)
def test_built_programs_match_onnx_runtime(case, board, tmp_path):
    model, inputs, wanted = opened(case, tmp_path)
    built = Built(board, model.module, model.input_shapes)
    outputs = built.run(inputs, threads=3).outputs
    torch.testing.assert_close(dict(zip(wanted, map(torch.tensor, outputs), strict=True)), wanted)
    verify(built.model, [x.numpy() for x in inputs], outputs)


def head(_, x):
    scores = x.flatten(2).transpose(1, 2)
    best, flat = scores.flatten(1).topk(5)
    place, kind = flat // 5, flat % 5
    cleared = x.clone()
    cleared[x < -0.25] = 0
    cleared[:, [3, 0], 1] = 2.0
    return (
        *(
            best,
            kind,
            scores[torch.arange(2)[:, None], place],
            scores.gather(1, place[..., None].expand(-1, -1, 5)),
        ),
        *(x.argmax(1), x.argmin(), *x.max(2), *x.sort(1, True), x.argsort(-1), cleared),
        *((x * 3).long(), (x > 0).any(1), (x > -1).all(3), x.masked_fill((x != 0) & ~(x >= 1), 5)),
        *(torch.div(x, 0.75, rounding_mode="trunc"), x.ceil(), torch.where(x.bool(), 1.0, x), x.sign()),
    )


def recurrent(net, x):
    sequence = x[:, 0]
    y, (h, c) = net.lstm(sequence)
    z, g = net.gru(sequence.transpose(0, 1), h[:1])
    return y, h, c, z, g, net.rnn(sequence)[0], *net.cell(z[0], (h[0], c[0])), net.gru_cell(z[1])


def layers():
    return {
        "lstm": nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True, dropout=0.5),
        "gru": nn.GRU(6, 3),
        "rnn": nn.RNN(6, 3, bias=False),
        "cell": nn.LSTMCell(3, 3),
        "gru_cell": nn.GRUCell(3, 2),
    }


@pytest.mark.parametrize("forward", [head, recurrent])
@torch.no_grad()
def test_pytorchs_operators_match_as_modules_and_as_files(forward, tmp_path):
    module, x = Net(forward, **layers()).eval(), torch.randn(X.shape)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    for source in (module, tmp_path / "m.pt2"):
        graph = open_model(source, example_input=x).graph
        assert_same(run_graph(graph, x), [y.float() for y in outputs_of(module(x))])


def test_a_recurrent_layers_weights_are_stored_once_whatever_its_length():
    cell = nn.GRU(32, 64)
    short, long = (Built("host", cell, [(steps, 1, 32)]).program.weight_bytes for steps in (2, 4))
    assert long < 1.05 * short


@pytest.mark.parametrize("forward", [lambda x: x.argmax(1), lambda x: x.flatten(1).topk(9)[1] // 7])
def test_the_check_notices_one_wrong_index(forward):
    model, x = Model(Net(lambda _, x: forward(x)), [(1, 5, 8, 8)]), torch.randn(1, 5, 8, 8)
    y = forward(x).float().numpy()
    verify(model, [x.numpy()], [y])
    y.flat[4] += 1
    with pytest.raises(EdgepackError, match="differs from PyTorch's by 1 "):
        verify(model, [x.numpy()], [y])


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda x: x[x > 0], "selects by a mask"),
        (lambda x: x.byte() + x.byte(), "computes in uint8"),
        (lambda x: x.long() & 3, "bits of int64"),
        (lambda x: x.index_put((x.argmax(0),), x[0]), "indices are computed from the input"),
        (lambda x: x.repeat(1, 2000).sort()[0], "limit is 4096"),
    ],
)
def test_what_floats_of_a_fixed_shape_cannot_do_is_refused(forward, reason):
    with pytest.raises(EdgepackError, match=reason):
        edgepack.save(Net(lambda _, x: forward(x)), "unwritten.epk", torch.zeros(4, 4))


BOXES = node("NonMaxSuppression", ["boxes", "scores", "three"], ["kept"])
KEEP = graph_of([node("Identity", ["boxes"], ["same"])], {}, ["same"])


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node("NonMaxSuppression", ["boxes", "scores"], ["y"])], "has no max_output_boxes_per_class"),
        ([BOXES, node("ReduceMax", ["kept"], ["y"])], "follows a non-maximum suppression"),
        ([node("ArgMax", ["boxes"], ["a"]), node("ReduceMean", ["a"], ["y"])], "computes in int64"),
        (
            [node("IsNaN", ["boxes"], ["c"]), node("If", ["c"], ["y"], then_branch=KEEP, else_branch=KEEP)],
            "a dynamic branch",
        ),
    ],
)
def test_onnx_that_would_give_another_answer_is_refused(nodes, reason, tmp_path):
    with pytest.raises(EdgepackError, match=reason):
        open_model(write(tmp_path / "m.onnx", nodes, suppressions()[1], stored=NUMBERS))


def test_a_model_that_ends_in_an_argmax_can_be_factorised(tmp_path):
    layers = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 1)
    )
    module, x = Net(lambda net, x: net.layers(x).argmax(1), layers=layers), torch.randn(16, 3, 12, 12)
    np.savez(tmp_path / "x.npz", x=x)
    small = edgepack.compress(module, shape=(1, 3, 12, 12), flops=0.7, data=tmp_path / "x.npz")
    classes = module(x)
    assert (small(x) == classes).sum() > classes.flatten().bincount().max()  # What a constant would get.
