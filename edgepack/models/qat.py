"""Import PyTorch modules from quantisation-aware training (`prepare_qat`), with their scales."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from edgepack.graph.graph import Graph, Node
from edgepack.graph.ops import run_graph, run_node
from edgepack.importers.capture import evaluating
from edgepack.importers.reparametrised import copy_module
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_TOLERANCE = 1e-4
"""Values may differ by this share of their largest entry: room for float32, and a fortieth of a step."""


class FixedQuantiser(nn.Module):
    """This is a fake quantiser as it stands, without the observer that moves its range."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.scale, self.zero = source.scale.detach().flatten().tolist(), source.zero_point.flatten().tolist()
        self.limits = source.activation_post_process.quant_min, source.activation_post_process.quant_max
        self.axis = source.ch_axis if len(self.scale) > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, self.scale[0], round(self.zero[0]), *self.limits)
        scale, zero = torch.tensor(self.scale), torch.tensor(list(map(round, self.zero)), dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(x, scale, zero, self.axis, *self.limits)


class _Unobserved(nn.Module):
    """This stands for a quantiser that saw no data. It raises only when it runs, since it may never run."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        raise EdgepackError(
            f"the model is prepared to be quantised, but {self.name} has never seen data; "
            "give its trained weights with --weights"
        )


def _is_fake_quantiser(module: nn.Module) -> bool:
    return isinstance(module, torch.ao.quantization.FakeQuantizeBase)


def _is_observer(module: nn.Module) -> bool:
    return isinstance(module, torch.ao.quantization.ObserverBase)


def with_fixed_quantisers(module: nn.Module) -> nn.Module:
    """Return the module itself if it has no fake quantisers, and else a copy in which they are fixed."""
    if not any(map(_is_observer, module.modules())):
        return module
    module = copy_module(module)
    part: Any
    for name, part in list(module.named_modules(remove_duplicate=False)):
        if name and _is_fake_quantiser(part):
            unset = part.scale.numel() == 1 and part.scale == 1 and part.zero_point == 0
            if part.fake_quant_enabled[0] and not (part.scale.isfinite() & (part.scale > 0)).all():
                raise EdgepackError(
                    f"{name} has a scale that is not a positive, finite number, as after a training that "
                    "diverged; give an earlier checkpoint with --weights"
                )
            fixed = _Unobserved(name) if unset else FixedQuantiser(part)
            module.set_submodule(name, fixed if part.fake_quant_enabled[0] else nn.Identity())
    if observers := [
        name for name, part in module.named_modules(remove_duplicate=False) if _is_observer(part)
    ]:
        note("The model has observers, which quantise nothing and are left out. --method int8 quantises it.")
    for name in observers:
        module.set_submodule(name, nn.Identity())
    return module


def as_integer_model(model: Model) -> Model:
    """Return a model with fixed quantisers as the integer network that a board runs, and any other as is."""
    if not model.input_shapes or not any(
        isinstance(part, FixedQuantiser | _Unobserved) for part in model.module.modules()
    ):
        return model
    check_capture(model.module, model.graph)
    return model_from_graph(model.graph, model.name, model.random_weights, model.preprocessing)


@torch.no_grad()
def check_capture(module: nn.Module, graph: Graph) -> None:
    """Raise if the graph differs from the module, whose outputs alone could hide a fault behind rounding.

    So each value is compared before it is rounded, and the graph goes on from the module's own rounding.
    """
    generator, seen = torch.Generator().manual_seed(0), defaultdict(list)
    inputs = [torch.randn(graph.shapes[name], generator=generator) for name in graph.inputs]

    def record(name: str, part: FixedQuantiser, operands: tuple[Tensor], result: Tensor) -> None:
        limits = [(limit - part.zero[0]) * part.scale[0] for limit in part.limits]
        seen[name].append((operands[0].clone(), result.clone(), limits))

    def compute(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
        if node.op != "quantise" or node.layer not in seen:
            return run_node(graph, node, *operands)
        for before, after, limits in seen[node.layer]:
            if _agree(operands[0].clamp(*limits), before.clamp(*limits), before):
                rounded = run_node(graph, node, before.clamp(*limits))
                # Only a tie may go the other way.
                ties = (rounded - after).abs() > 0.5 * node.attrs["scale"]
                if ties.sum() <= 1 + 1e-3 * ties.numel():
                    return after
        raise _differs(node.layer)

    with evaluating(module), ExitStack() as hooks:
        for name, part in module.named_modules():
            if isinstance(part, FixedQuantiser):
                hooks.enter_context(part.register_forward_hook(partial(record, name)))
        results = [y for y in tree_leaves(module(*(x.clone() for x in inputs))) if isinstance(y, Tensor)]
    for ours, theirs in zip(run_graph(graph, *inputs, compute=compute), results, strict=True):
        if theirs.is_floating_point() and not _agree(ours, theirs, theirs):
            raise _differs("its output")


def _agree(ours: Tensor, theirs: Tensor, size: Tensor) -> bool:
    limit = _TOLERANCE * float(size.nan_to_num(0, 0, 0).abs().max())
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, 0, limit, equal_nan=True)


def _differs(where: str) -> EdgepackError:
    return EdgepackError(
        f"as edgepack reads the quantised model, it differs from PyTorch at {where}; please report this, "
        "and give the float model to `edgepack compress --method int8` meanwhile"
    )
