"""Each form's description against the layer that PyTorch runs, and sizes in bytes against their types."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from edgepack import EdgepackError
from edgepack.graph.counts import layer_counts
from edgepack.graph.forms import FORMS, dense_baseline, form_of, form_of_module
from edgepack.importers.capture import capture
from edgepack.models import epk
from edgepack.models.model import Model
from edgepack.util.dtype import BIT

SHAPE = (2, 8, 11, 9)


def dense_layer(name):
    if not FORMS[name].on_images:
        return nn.Linear(9, 5)
    groups = 1 if name in ("basis", "binary") else 2
    return nn.Conv2d(8, 12, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1), groups=groups)


def layer_in_form(name):
    sizes = {"rank": 3, "splits": 2 if name == "basis" else 1} if len(FORMS[name].roles) > 1 else {}
    form = form_of_module(dense_layer(name), SHAPE).to(name, **sizes)
    tensors = {role: nn.Parameter(torch.randn(shape)) for role, shape in form.shapes.items()}
    return form, tensors, form.module(tensors).eval()


@pytest.mark.parametrize("name", FORMS)
@torch.no_grad()
def test_a_form_describes_the_layer_that_it_makes(name):
    (form, _, layer), x = layer_in_form(name), torch.randn(SHAPE)
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
    assert y.shape == dense_layer(name)(x).shape
    assert 2 * form.macs == counter.get_total_flops()
    assert form.weights == sum(weight.numel() for weight in layer.parameters())

    graph = capture(nn.Sequential(layer), [SHAPE])
    assert form_of(graph, graph.nodes[0]) == form
    baseline = dense_baseline(graph) or graph
    assert form_of(baseline, baseline.nodes[0]) == form_of_module(dense_layer(name), SHAPE)


@pytest.mark.parametrize("name", ["dense", "spatial", "channel", "basis"])
@torch.no_grad()
def test_the_factors_in_a_row_compute_the_layer(name):
    form, tensors, layer = layer_in_form(name)
    x = y = torch.randn(SHAPE)
    for factor in form.factors:
        window, filters = factor.window, tensors[factor.role].reshape(factor.shape)
        filters = filters.repeat(factor.groups if factor.shared else 1, 1, 1, 1)
        assert y.shape[1:] == (factor.in_channels, *window.size)
        y = F.conv2d(y, filters, None, window.stride, window.padding[:2], window.dilation, factor.groups)
    torch.testing.assert_close(y, layer(x), rtol=1e-4, atol=1e-4)


def test_bytes_follow_the_types_and_an_unknown_type_is_not_taken_for_bits():
    graph = capture(nn.Sequential(nn.Linear(100, 8, bias=False)), [(1, 100)])

    def counted(weight_type, **node):
        tensors = {key: tensor.to(weight_type) for key, tensor in graph.tensors.items()}
        (count,) = layer_counts(replace(graph, tensors=tensors, nodes=[replace(graph.nodes[0], **node)]))
        return count.weight_bytes, count.activation_bytes

    assert counted(torch.float32) == (3200, 432)
    assert counted(torch.bool, dtype=BIT) == (100, 401)
    assert counted(torch.int8) == (800, 432)
    with pytest.raises(EdgepackError, match="does not compute in int64"):
        counted(torch.int64)


def test_a_file_is_not_written_with_types_that_it_cannot_name(tmp_path):
    model = Model(nn.Sequential(nn.Linear(4, 2)), [(1, 4)])
    graph = model.graph
    bits = replace(graph, nodes=[replace(graph.nodes[0], dtype=BIT)])
    integers = replace(graph, tensors={key: t.to(torch.int8) for key, t in graph.tensors.items()})
    for other in (bits, integers, replace(graph, input_dtype=BIT)):
        with pytest.raises(EdgepackError, match=r"float32|wrong type"):
            epk.write(model, other, tmp_path / "model.epk")
    assert not list(tmp_path.iterdir())
