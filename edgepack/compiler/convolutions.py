"""From convolution and dense layers, plain or compressed, to chains of kernels with packed weights."""

import math
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from edgepack.compiler.epilogue import Epilogue, find_epilogue
from edgepack.compiler.filters import Filters
from edgepack.compiler.joining import Layers, joined
from edgepack.compiler.preludes import Prelude
from edgepack.compiler.relax import Var
from edgepack.compiler.scaling import Tail, find_tail
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.tuning import Tuning
from edgepack.compiler.unpacking import Recipe, basis_recipe, recipe_for
from edgepack.compiler.values import Values
from edgepack.compiler.wide_weights import with_copied_inputs
from edgepack.graph.forms import Factor, Form, form_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.packed import gains_of, packed_form
from edgepack.graph.window import Window
from edgepack.hardware.core import Core
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.codegen.kernel import OVERREAD_BYTES
from edgepack.kernels.codegen.requantise import pack_constants
from edgepack.kernels.conv.direct import with_int16_terms
from edgepack.kernels.conv.frequency import Frequency, coefficients, with_sparsity
from edgepack.kernels.depthwise.conv import with_int16_taps
from edgepack.kernels.gemm.tile import NUMBERS, has_halves
from edgepack.kernels.ops.patches import Patches
from edgepack.kernels.schedules import Chain, between, cheapest, choose_kernel
from edgepack.kernels.stages import SUM_BITS, Conv, ConvStage
from edgepack.kernels.strips import StripKernel
from edgepack.kernels.winograd.transforms import sum_bits
from edgepack.nn.integer import IntegerConv, IntegerLayer, Requantisation, Rounding
from edgepack.util.digests import array_digest
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8, DType

_MAX_PLANES = 4
_TYPICAL_WEIGHT = 24
"""Weights of this size allow the overflow groups that `--method int8` keeps, and no larger ones."""


def _is_common(graph: Graph, node: Node, factor: Factor) -> bool:
    key = node.tensors.get(factor.role)
    return factor.shared and sum(key in each.tensors.values() for each in graph.nodes) > 1


def _integer_factors(graph: Graph, node: Node, layer: IntegerLayer) -> list[Filters]:
    found = []
    for each, conv in zip(form_of(graph, node).factors, layer.factors, strict=True):
        weight, own = conv.weight[: each.shape[0]], conv.requantisation
        shared = array_digest(weight) if each.shared else None
        filters = Filters(
            each.window, weight, own.bias, each.groups, shared, own.multiplier, integer=conv, gains=own.gains
        )
        if _is_common(graph, node, each):
            basis = graph.tensors[node.tensors[each.role]].numpy()
            is_slice = np.array_equal(basis[:, : weight.shape[1]], weight)
            filters = replace(filters, common=True, basis=basis if is_slice else None)
        found.append(replace(filters, packed=packed_form(graph, weight)))
    rounding = found[-1].rounding
    return [*found[:-1], replace(found[-1], rectifies=bool(rounding and rounding.low >= node.zero))]


def _factors(graph: Graph, node: Node) -> list[Filters]:
    if isinstance(node.integer, IntegerLayer):
        return _integer_factors(graph, node, node.integer)
    arrays = {role: graph.tensors[key].detach().numpy() for role, key in node.tensors.items()}
    *leading, last = (
        Filters(
            each.window,
            arrays[each.role].reshape(each.shape),
            groups=each.groups,
            shared=node.tensors[each.role] if each.shared else None,
            unread=each.unread,
            common=_is_common(graph, node, each),
            packed=packed_form(graph, arrays[each.role]),
        )
        for each in form_of(graph, node).factors
    )
    return [*leading, replace(last, bias=arrays.get("bias"))]


def _widened(array: np.ndarray, axis: int, groups: int, lanes: int) -> np.ndarray:
    """Pad each group along `axis` with zeros to whole vectors."""
    grouped = array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])
    widths = [(0, -size % lanes if i == axis + 1 else 0) for i, size in enumerate(grouped.shape)]
    padded = np.pad(grouped, widths) if any(after for _, after in widths) else grouped
    return padded.reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


def _widen_outputs(factor: Filters, groups: int, lanes: int) -> Filters:
    columns = {name: getattr(factor, name) for name in ("bias", "scale", "gains")}
    widened: dict[str, Any] = {k: _widened(x, 0, groups, lanes) for k, x in columns.items() if x is not None}
    return replace(
        factor, weight=_widened(factor.weight, 0, 1 if factor.shared else groups, lanes), **widened
    )


def _merge_groups(factor: Filters, lanes: int) -> Filters:
    """Join neighbouring groups, with zero weights between them, until each has whole vectors of outputs."""
    outputs, inputs = len(factor.weight) // factor.groups, factor.weight.shape[1]
    divisors = (m for m in range(1, factor.groups + 1) if factor.groups % m == 0)
    merged = next((m for m in divisors if m * outputs % lanes == 0), factor.groups)
    if merged == 1:
        return factor
    blocks = factor.weight.reshape(-1, merged, outputs, 1, *factor.weight.shape[1:])
    weight = blocks * np.eye(merged, dtype=blocks.dtype)[:, None, :, None, None, None]
    weight = weight.reshape(len(factor.weight), merged * inputs, *factor.weight.shape[2:])
    return replace(factor, weight=weight, groups=factor.groups // merged)


def _aligned(factors: list[Filters], core: Core) -> list[Filters]:
    """Return factors that compute the same function, with whole vectors of outputs in every group."""
    *leading, last = factors
    lanes = core.block(last.dtype)
    for i, first in enumerate(leading):
        if first.groups > 1 and not first.depthwise:
            last = replace(last, weight=_widened(last.weight, 1, first.groups // last.groups, lanes))
        leading[i] = _aligned_outputs(first, lanes)
    lanes = lanes if last.depthwise else core.block(last.out_dtype)
    return [*leading, _aligned_outputs(last if last.depthwise else _merge_groups(last, lanes), lanes)]


def _aligned_outputs(factor: Filters, lanes: int) -> Filters:
    if not factor.depthwise:
        return _widen_outputs(factor, factor.groups, lanes)
    widened = _widen_outputs(factor, 1, lanes)
    return replace(widened, groups=len(widened.weight))


def _chain(core: Core, batch: int, factors: list[Filters], pitch: int, residual: bool) -> Chain:
    windows = [factor.window for factor in factors]
    if all(window.is_pointwise(0) and window.is_pointwise(1) for window in windows):
        # Pixels are independent, so strips need not follow the rows.
        batch, windows = 1, [Window((batch * math.prod(windows[0].size), 1))] * len(factors)
    convs = []
    for factor, window in zip(factors, windows, strict=True):
        shared = factor.shared is not None and factor.groups > 1
        adds = residual and factor is factors[-1]
        channels = factor.in_channels, pitch, factor.out_channels
        conv = Conv(
            window,
            *channels,
            factor.groups,
            shared,
            adds,
            factor.activation,
            factor.unread,
            factor.common,
            adds_last=factor.adds_last,
        )
        if factor.integer:
            has_table = factor.table is not None
            conv = replace(
                conv, dtype=INT8, out_dtype=factor.out_dtype, rounding=factor.rounding, table=has_table
            )
            conv = replace(conv, sum_bits=max(SUM_BITS, sum_bits(factor.integer)))
        elif factor.halved:
            widens = factor.real != FLOAT16 and not factor.depthwise
            conv = replace(conv, dtype=factor.real, out_dtype=factor.real, widens=widens)
        convs.append(with_int16_terms(core, with_int16_taps(conv, factor.weight), factor.weight))
        pitch = factor.out_channels
    if len(convs) == 1 and convs[0].groups == 1 and factors[0].packed and not factors[0].integer:
        convs = [with_sparsity(convs[0], factors[0].packed)]
    return Chain(batch, tuple(convs))


def _blank(factor: Factor, dtype: DType) -> Filters:
    shared = "blank" if factor.shared else None
    if dtype != INT8:
        return Filters(
            factor.window, np.broadcast_to(np.float32(0), factor.shape), None, factor.groups, shared
        )
    weight = np.broadcast_to(np.int8(_TYPICAL_WEIGHT), factor.shape)
    zeros = np.zeros(factor.out_channels, np.int32)
    integer = IntegerConv(weight, 0, Requantisation(zeros[:1], zeros[:1], Rounding()), groups=factor.groups)
    return Filters(factor.window, weight, zeros, factor.groups, shared, zeros, integer=integer)


def _as_patches(core: Core, given: list[Filters], pitch: int) -> tuple[Patches, list[Filters]] | None:
    """Return an int8 stem as a copy of each window and a 1x1 layer, or None for any other layer."""
    stem, window = given[0], given[0].window
    is_tight = pitch == stem.in_channels < core.block(INT8) and stem.groups == 1 and not stem.shared
    if (
        given[1:]
        or not (stem.integer and (is_tight or stem.is_wide))
        or window.dilation != (1, 1)
        or window.kernel[0] == 1
    ):
        return None
    weight = np.pad(stem.weight, ((0, 0), (0, pitch - stem.in_channels), (0, 0), (0, 0)))
    weight, copies = with_copied_inputs(weight.transpose(0, 2, 3, 1).reshape(len(weight), -1, 1, 1))
    return Patches(core, window, pitch, copies), [
        replace(stem, window=Window(window.out), weight=weight, packed=None)
    ]


def _after(patches: Patches, chain: Chain, batch: int) -> Chain:
    """Return the chain of a 1x1 layer with strips that follow the rows of its patches."""
    return Chain(batch, (replace(chain.convs[0], window=Window(patches.window.out)),))


def blank_kernel(
    form: Form, tuning: Tuning, dtype: DType, residual: bool, activation: Activation | None
) -> StripKernel:
    """Return the kernel that a layer of ordinary weights becomes among images."""
    core, (*leading, last) = tuning.core, (_blank(factor, dtype) for factor in form.factors)
    given = [*leading, replace(last, activation=None if dtype == INT8 else activation)]
    factors = _aligned(given, core)
    is_stem = dtype == INT8 and form.on_images and factors[0].in_channels <= 3 and factors[0].groups == 1
    pitch = factors[0].in_channels if is_stem else core.padded(factors[0].in_channels, dtype)
    kernels = [choose_kernel(core, _chain(core, form.batch, factors, pitch, residual), tuning)[0]]
    if found := _as_patches(core, given, pitch):
        patches, flat = found
        chain = _chain(core, form.batch, _aligned(flat, core), patches.out_pitch, residual)
        chain = _after(patches, chain, form.batch)
        kernels.append(between(core, chain, tuning(chain.ordinary), patches, None))
    return kernels[cheapest(kernels)]


def _packed_weights(stage: ConvStage, factor: Filters) -> np.ndarray:
    weight = coefficients(factor.packed) if factor.packed and isinstance(stage, Frequency) else factor.weight
    if factor.scale is None or factor.integer:
        return stage.pack(weight)
    return stage.pack(weight * factor.scale.astype(np.float32)[: len(weight), None, None, None])


def _recipe(
    stage: ConvStage, core: Core, factors: list[Filters], index: int, panels: np.ndarray
) -> Recipe | None:
    """Return how a program decodes the panels of `factors[index]`, which is not yet aligned, or None."""
    factor = factors[index]
    weight = factor.weight

    def numbers(shape: tuple[int, ...]) -> np.ndarray:
        """Return the panels with each weight's number in a tensor of this shape."""
        whole = np.arange(1, math.prod(shape) + 1, dtype=NUMBERS).reshape(shape)
        numbered = replace(factor, weight=whole[:, : weight.shape[1]])
        return stage.pack(_aligned([numbered if x is factor else x for x in factors], core)[index].weight)

    if factor.basis is not None and not factor.packed:
        return basis_recipe(factor.basis, numbers(factor.basis.shape), panels)
    if not factor.packed or isinstance(stage, Frequency):
        return None
    if factor.integer:
        stored = factor.packed.quantised(weight.shape)
        assert stored.scale is not None
        if not np.array_equal(stored.qvalues.numpy(), weight):  # Its overflow groups differ.
            return None
        gains = gains_of(stored.scale).numpy()
    else:
        gains = np.ones(len(weight)) if factor.scale is None else factor.scale
    return recipe_for(factor.packed, gains, stage.spread, numbers(weight.shape), panels)


def _packed_bias(core: Core, factor: Filters) -> np.ndarray:
    if factor.integer:
        assert factor.bias is not None and factor.scale is not None
        widened = replace(
            factor.integer.requantisation, bias=factor.bias, multiplier=factor.scale, gains=factor.gains
        )
        sums = np.resize(factor.weight.sum((1, 2, 3), np.int64), factor.out_channels)
        return pack_constants(core, widened, factor.integer.zero, sums, factor.table)
    return (np.zeros(factor.out_channels) if factor.bias is None else factor.bias).astype(factor.real.word)


class _Plan(NamedTuple):
    """This is one way to run some layers as a kernel."""

    prelude: Prelude | None
    factors: list[Filters]
    chain: Chain
    tail: Tail | None
    kernel: StripKernel
    tuned: bool


class Convolutions:
    def __init__(
        self, values: Values, tuning: Tuning, lower: Callable[[Node], None], halved: Set[str]
    ) -> None:
        """`halved` has the outputs of the layers whose weights were halves."""
        self._values, self._tuning, self._lower, self._halved = values, tuning, lower, halved
        self._core: Core = values.core
        self._bases: dict[tuple[object, ...], Constant] = {}
        self._widths: dict[int, int] = {}

    def lower(self, node: Node) -> None:
        values = self._values
        shape = values.graph.shapes[node.inputs[0]]
        form = form_of(values.graph, node)
        on_rows = not form.on_images and len(shape) != 2
        nodes, given, epilogue = self._collect(node, -1 if on_rows else 1)
        prelude, source, pitch = self._input(node.inputs[0], given, on_rows)
        plans = [] if given[0].is_wide else [self._plan(prelude, given, pitch, form.batch, epilogue, on_rows)]
        if patches := _as_patches(self._core, given, pitch):
            (copying, flat), stem = patches, _aligned(given, self._core)[0]
            prelude = Prelude(copying, [source], ("zeros", Constant(partial(_packed_bias, self._core, stem))))
            plans.append(self._plan(prelude, flat, copying.out_pitch, form.batch, epilogue, on_rows))
        plan = plans[cheapest([each.kernel for each in plans])] if patches else plans[0]
        prelude, given, chain, tail, kernel, tuned = plan
        factors, planes = _aligned(given, self._core), chain.convs[-1].planes
        in_halves, more = factors[0].dtype == FLOAT16, prelude.inputs[1:] if prelude else []
        nodes += [prelude.computes] if prelude and prelude.computes else []

        operands = [source, "zeros", "zeros", *(prelude.operands if prelude else ())]
        if epilogue.residual and on_rows:
            operands[1] = values.plain(epilogue.residual)
        elif epilogue.residual:
            operands[1] = (
                values.halves(epilogue.residual)[0] if in_halves else values.image(epilogue.residual)
            )
        if (first := factors[0].integer) and first.zero and kernel.launch.zeros_bytes:
            operands[2] = self._border(first.zero, kernel.launch.zeros_bytes)
        stages = [stage for stage in kernel.stages if isinstance(stage, ConvStage)]
        for index, (stage, factor) in enumerate(zip(stages, factors, strict=True)):
            weights = Constant(
                partial(_packed_weights, stage, factor), partial(_recipe, stage, self._core, given, index)
            )
            if factor.shared:
                weights = self._bases.setdefault((factor.shared, stage.weight_dtype, stage.packing), weights)
            operands += [weights, Constant(partial(_packed_bias, self._core, factor))]
        step = Step(
            kernel,
            "conv" if form.on_images else "linear",
            nodes,
            chain=Chain(chain.batch, tuple(replace(conv, planes=1) for conv in chain.ordinary.convs)),
            tuned=tuned,
            dtype=factors[0].dtype,
        )
        values.fuse(nodes)
        if tail:
            values.fuse(tail.nodes)
            step = replace(step, nodes=nodes + tail.nodes, trace=tail.trace)
            values.call(step, [*operands, *tail.operands(values), *more], tail.output)
            return
        operands += more
        inner, out_shape, last = (
            f"{epilogue.output}\0inner",
            values.graph.shapes[epilogue.output],
            factors[-1],
        )
        if on_rows:
            values.declare(inner, (math.prod(out_shape[:-1]), out_shape[-1]), nodes[-1])
            values.call(step, operands, inner)
            values.define(epilogue.output, "plain", values.function.view(values.plain(inner), out_shape))
        elif planes > 1:
            values.call_by_planes(step, operands, epilogue.output, planes, in_halves)
        elif last.out_channels > self._core.padded(out_shape[1], last.out_dtype):
            values.declare(inner, (out_shape[0], last.out_channels, *out_shape[2:]), nodes[-1])
            values.call(step, operands, inner)
            values.rearrange(epilogue.output, values.origins(inner)[: out_shape[1]])
        else:
            values.call(step, operands, epilogue.output, in_halves)

    def _plan(
        self,
        prelude: Prelude | None,
        given: list[Filters],
        pitch: int,
        batch: int,
        epilogue: Epilogue,
        on_rows: bool,
    ) -> _Plan:
        core, before, scaling = self._core, prelude.stage if prelude else None, None
        chain = _chain(core, batch, _aligned(given, core), pitch, epilogue.residual is not None)
        chain = _after(before, chain, batch) if isinstance(before, Patches) else chain
        tail, (*leading, last) = None if on_rows else self._tail(chain, epilogue.output), chain.convs
        if tail:
            # A tile clamps for nothing.
            later = (
                None if (last.activation and last.activation.bounds) or last.adds_last else last.activation
            )
            scaling = tail.stage(self._values, Window(last.window.out), last.out_channels, later)
            last = replace(last, activation=None) if later else last
        elif not on_rows:
            last = replace(last, planes=self._planes(chain, epilogue.output))
        chain = Chain(chain.batch, (*leading, last))
        if not (before or scaling):
            return _Plan(prelude, given, chain, tail, *choose_kernel(core, chain, self._tuning))
        recorded = self._tuning(chain.ordinary)
        return _Plan(
            prelude, given, chain, tail, between(core, chain, recorded, before, scaling), bool(recorded)
        )

    def _input(self, name: str, factors: list[Filters], on_rows: bool) -> tuple[Prelude | None, Var, int]:
        """Return any stage that makes the input, what the kernel reads first, and the input's pitch."""
        values, first = self._values, factors[0]
        if on_rows:
            return None, values.plain(name), values.graph.shapes[name][-1]
        is_flat = all(
            each.window.is_pointwise(0) and each.window.is_pointwise(1) and not each.depthwise
            for each in factors
        )
        if is_flat and (prelude := values.prelude(name, first.dtype)):
            return prelude, prelude.inputs[0], prelude.stage.out_pitch
        if first.dtype == FLOAT16:
            source, pitch = values.halves(name, may_be_tight=first.groups == 1)
        elif first.groups == 1:
            source, pitch = values.pixels(name)
        else:
            source, pitch = values.image(name), self._core.padded(values.graph.shapes[name][1], first.dtype)
        return None, source, pitch

    def _planes(self, chain: Chain, name: str) -> int:
        """Return into how many equal runs of channels a 1x1 layer's readers split its output, or else 1."""
        graph, conv = self._values.graph, chain.convs[-1]
        is_plain = conv.window.kernel == (1, 1) and conv.groups == 1 and not (conv.residual or conv.table)
        if (
            chain.is_bottleneck
            or not is_plain
            or conv.common
            or conv.dct_nonzeros is not None
            or name in graph.outputs
        ):
            return 1
        readers = graph.consumers[name]
        if any(node.op != "slice" or (node.attrs["axis"], node.attrs["step"]) != (1, 1) for node in readers):
            return 1
        size = math.gcd(
            graph.shapes[name][1],
            *(x for n in readers for x in (n.attrs["start"], graph.shapes[n.output][1])),
        )
        count = graph.shapes[name][1] // size
        return count if size % self._core.block(conv.out_dtype) == 0 and count <= _MAX_PLANES else 1

    def _tail(self, chain: Chain, name: str) -> Tail | None:
        """Return what a layer's float32 result can take over: a PReLU, or its way to int8."""
        last = chain.convs[-1]
        if chain.convs[2:] or last.out_dtype != FLOAT32 or last.dct_nonzeros is not None:
            return None
        tail = find_tail(self._values, name, self._values.graph.sole_consumer(name))
        return tail if tail.qparams or tail.are_slopes or (tail.nodes and last.dtype == INT8) else None

    def _border(self, zero: int, size: int) -> Constant:
        """Return a row of padding. Layers with one zero point share the longest that any needs."""
        self._widths[zero] = max(self._widths.get(zero, 0), size)
        row = Constant(lambda: np.full(self._widths[zero] + OVERREAD_BYTES, zero, np.int8))
        return self._bases.setdefault((zero,), row)

    def _collect(self, node: Node, axis: int) -> Layers:
        """Return the layer, the plain ones after it that belong with it, and what they absorb."""
        values, core = self._values, self._core

        def layer(each: Node) -> Layers:
            epilogue = find_epilogue(values, each, self._lower, axis)
            *leading, last = _factors(values.graph, each)
            factors = [*leading, last.folding(epilogue)]
            if each.output in self._halved and (epilogue.scale == 1).all():
                # A dense layer waits for its weights, and not for arithmetic, so it keeps its precision.
                real = FLOAT16 if has_halves(core) and form_of(values.graph, each).on_images else FLOAT32
                factors = [replace(factor, halved=True, real=real) for factor in factors]
            return Layers([each, *epilogue.nodes], factors, epilogue)

        def chain(layers: Layers, pitch: int) -> Chain:
            batch = form_of(values.graph, node).batch
            return _chain(
                core, batch, _aligned(layers.factors, core), pitch, layers.epilogue.residual is not None
            )

        return joined(values, node, layer, chain)
