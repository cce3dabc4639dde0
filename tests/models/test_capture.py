import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from edgepack import EdgepackError
from edgepack.graph.counts import layer_counts, total_macs
from edgepack.graph.ops import run_graph, run_node
from edgepack.graph.vocabulary import OPERATORS
from edgepack.importers.capture import capture
from edgepack.models.rebuild import RebuiltModule
from tests.models import networks
from tests.models.networks import FAMILIES, SHAPE, Net, assert_same, outputs_of, randomised

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@cache
def captured(family):
    module = randomised(family())
    return module, capture(module, [SHAPE])


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_graph_computes_what_the_module_does(family):
    module, graph = captured(family)
    x = torch.randn(SHAPE)
    values = {graph.inputs[0]: x}
    for node in graph.nodes:
        values[node.output] = run_node(graph, node, *(values[name] for name in node.inputs))
        assert values[node.output].shape == graph.shapes[node.output], node
    assert_same([values[name] for name in graph.outputs], module(x))


def test_the_families_cover_the_vocabulary():
    used = {node.op for family in FAMILIES for node in captured(family)[1].nodes}
    assert used == set(OPERATORS) - {"quantise"}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_rebuilt_module_treats_every_sample_of_a_batch_alike(family):
    module, graph = captured(family)
    x = torch.randn(3, *SHAPE[1:])
    singly = zip(*(outputs_of(module(sample)) for sample in x.split(1)), strict=True)
    assert_same(RebuiltModule(graph)(x), [torch.cat(parts) for parts in singly])


@pytest.mark.parametrize("family", [networks.convolutions, networks.compressed, networks.residual])
def test_a_rebuilt_module_is_captured_again_under_the_same_names(family):
    graph = captured(family)[1]
    again = capture(RebuiltModule(graph), [SHAPE])
    assert [(n.op, n.layer, n.attrs) for n in again.nodes] == [(n.op, n.layer, n.attrs) for n in graph.nodes]
    x = torch.randn(SHAPE)
    assert_same(run_graph(again, x), run_graph(graph, x), tolerance=0)


def test_a_rebuilt_module_trains_like_the_original():
    original, graph = captured(networks.residual)
    original, rebuilt = copy.deepcopy(original).train(), copy.deepcopy(RebuiltModule(graph)).train()
    assert type(rebuilt.blocks[-1].conv) is nn.Conv2d
    x = torch.randn(5, 4, 9, 7)  # it has no size written into it
    for module in (original, rebuilt):
        torch.manual_seed(1)  # the same dropout mask
        module(x).square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    torch.testing.assert_close(rebuilt.state_dict(), original.state_dict())


def test_a_rebuilt_module_refuses_sizes_that_it_would_get_wrong():
    with pytest.raises(
        EdgepackError, match=r"saved for inputs of shape \[\[1, 4, 6, 8\]\].*only the batch size may"
    ):
        RebuiltModule(captured(networks.rearrangements)[1])(torch.randn(1, 4, 8, 6))
    across = RebuiltModule(capture(Net(lambda _, x: x - x.mean(0)), [(2, 3)]))
    with pytest.raises(EdgepackError, match="works across a batch of 2"):
        across(torch.randn(3, 3))


def test_layers_keep_the_users_names():
    nodes = [(n.op, n.layer) for n in captured(networks.residual)[1].nodes if n.op != "constant"]
    assert nodes[:6] == [
        ("conv2d", "blocks.0.conv"),
        ("batch_norm", "blocks.0.bn"),
        ("clamp", "blocks.0.relu"),
        ("mul", "blocks.0.mul"),
        ("add", "blocks.0.add"),
        ("clamp", "blocks.0.relu"),
    ]


def test_compressed_layers_are_one_operator_each_and_a_shared_basis_one_tensor():
    nodes = captured(networks.compressed)[1].nodes
    assert [node.layer for node in nodes] == list("01234567")
    assert nodes[1].tensors["basis"] == nodes[2].tensors["basis"]


def test_a_module_in_training_mode_gives_its_eval_output_and_is_left_alone():
    module = randomised(networks.residual()).train()
    module.blocks[0].bn.eval()
    modes, state = [part.training for part in module.modules()], copy.deepcopy(module.state_dict())
    graph = capture(module, [SHAPE])
    assert [part.training for part in module.modules()] == modes
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    x = torch.randn(SHAPE)
    expected = module.eval()(x)
    randomised(module, seed=1)  # the graph is a snapshot
    assert_same(run_graph(graph, x), expected)


def test_several_inputs_and_nested_outputs_and_half_precision():
    module = Net(lambda net, x, y: {"a": net.fc(y), "b": [x * y[..., None], None]}, fc=nn.Linear(3, 2)).half()
    graph = capture(module, [(2, 3, 5), (2, 3)])
    assert module.fc.weight.dtype == torch.float16
    x, y = torch.randn(2, 3, 5), torch.randn(2, 3)
    assert_same(run_graph(graph, x, y), [module.fc.float()(y), x * y[..., None]])


def _blocks(net, x):
    with torch.enable_grad():
        y = net.stem[:2](x)
    with torch.autocast("cpu", enabled=False):
        return y.relu(), y + x


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_grad_and_autocast_blocks_and_hook_based_reparametrisations():
    stem = nn.Sequential(nn.utils.weight_norm(nn.Conv2d(4, 4, 1)), nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)))
    module, x = Net(_blocks, stem=stem).eval(), torch.randn(SHAPE)
    graph = capture(module, [SHAPE])
    assert [node.layer for node in graph.nodes] == ["stem.0", "stem.1", "relu", "add"]
    assert_same(run_graph(graph, x), module(x))


def test_everything_unsupported_is_named_at_once():
    module = nn.Sequential(
        Net(lambda _, x: F.interpolate(x, scale_factor=2, mode="bicubic", antialias=True)),
        Net(lambda _, x: x.cumsum(1)),
        Net(lambda _, x: F.conv2d(x, x[:, :, :1, :1])),
        Net(lambda _, x: F.max_pool2d(x, 2, return_indices=True)[1].float()),
        Net(lambda _, x: x.nonzero().sin()),
    )
    with pytest.raises(EdgepackError) as raised:
        capture(module, [SHAPE])
    for expected in (
        "_upsample_bicubic2d_aa.vec: in 0",
        "cumsum: in 1",
        "(its weight is computed from the input): in 2",
        "(only its first result is supported): in 3",
        "nonzero (a dynamic shape or branch: it depends on the input's values): in 4",
        "sin: in 4",
    ):
        assert expected in str(raised.value)


def _into_integers(x):
    return torch.zeros(x.shape, dtype=torch.int64).copy_(x) * 1.0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum(1, dtype=torch.int64), "converts to torch.int64"),
        (_into_integers, "converts to torch.int64"),
        (lambda x: x.as_strided((4, 4), (1, 4)), "arbitrary strides"),
        (lambda x: torch.ops.aten.upsample_nearest2d(x[None, None], [9, 9], 2.0, 2.0), r"not \[1, 1, 9, 9\]"),
    ],
)
def test_an_argument_that_a_rule_cannot_honour_is_refused(function, message):
    with pytest.raises(EdgepackError, match=message):
        capture(Net(lambda _, x: function(x)), [(4, 4)])


def test_a_norm_that_takes_the_inputs_statistics_even_in_eval_mode():
    def forward(net, x):
        stored = net.bn.running_mean, net.bn.running_var
        return F.batch_norm(x, *stored, training=True), F.instance_norm(x, *stored), F.group_norm(x[0, 0], 8)

    module, x = Net(forward, bn=nn.BatchNorm2d(4)), torch.randn(SHAPE)
    assert_same(run_graph(capture(module, [SHAPE]), x), module(x), tolerance=1e-4)


def test_a_branch_on_values_is_named_with_its_layer(capfd):
    with pytest.raises(EdgepackError, match="dynamic shape or branch: in 1, "):
        capture(nn.Sequential(nn.ReLU(), Net(lambda _, x: x if x.sum() > 0 else -x)), [SHAPE])
    assert capfd.readouterr() == ("", "")


def test_a_model_that_keeps_state_between_runs_is_refused():
    module = Net(lambda net, x: net.total.add_(x.mean()) * x)
    module.register_buffer("total", torch.zeros(()))
    with pytest.raises(EdgepackError, match="changes total on every run"):
        capture(module, [SHAPE])
    assert module.total == 0


def test_a_wrong_input_shape_is_named_with_its_layer(capfd):
    with pytest.raises(EdgepackError, match=r"(?s)shape 1,3,6,8: in blocks\.0\.conv, .*--shape"):
        capture(networks.residual(), [(1, 3, 6, 8)])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("family", [networks.convolutions, networks.compressed, networks.residual])
def test_macs_agree_with_pytorchs_own_counter(family):
    module, graph = captured(family)
    with FlopCounterMode(display=False) as counter:
        module(torch.randn(SHAPE))
    assert 2 * total_macs(graph) == counter.get_total_flops()


def test_parameters_and_bytes_count_a_shared_basis_once_and_bits_as_bits():
    module, graph = captured(networks.compressed)
    counts = {count.layer: count for count in layer_counts(graph)}
    assert sum(c.parameters for c in counts.values()) == sum(p.numel() for p in module.parameters())
    assert counts["2"].weight_bytes == 4 * (6 * 2 * 5 + 6)
    assert counts["4"].weight_bytes == 48 + 4 * 7  # 378 bits, and a scale for each filter
