"""Capture a live PyTorch module as a graph, through `torch.export`."""

import io
import logging
import operator
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from itertools import chain
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor, fx, nn

from edgepack.graph.graph import Graph, Shape
from edgepack.importers.aten import BLOCKS, Call, Program, Ref, TensorLayout, module_path, translate
from edgepack.importers.reparametrised import copy_module
from edgepack.util.errors import EdgepackError

LAYER_ANNOTATION = "edgepack_layer"
PORTS = "_edgepack_ports"
"""A module's attribute of this name holds the names of its inputs and of its outputs."""


def capture(module: nn.Module, input_shapes: Sequence[Shape], outputs: Sequence[str] = ()) -> Graph:
    """Return the graph of the module in eval mode, for float32 inputs of these shapes. It is left unchanged.

    `outputs` names the layers to end at, in place of its own results.
    """
    module = as_float32(module)
    inputs = tuple(torch.zeros(shape) for shape in input_shapes)
    with evaluating(module), torch.no_grad():
        try:
            exported = _export(module, inputs, outputs)
        except Exception as error:  # The user's own forward() runs here, and may raise anything.
            raise _explain(error, module, inputs) from error
    program = _read(exported)
    program.ports = vars(module).get(PORTS, program.ports)
    return translate(program, "the model", outputs)


def _export(
    module: nn.Module, inputs: tuple[Tensor, ...], outputs: Sequence[str]
) -> torch.export.ExportedProgram:
    """Export the module. If what follows the wanted `outputs` cannot be traced, it is not run."""
    with _quiet_exporter(), fx.traceback.preserve_node_meta():
        try:
            return torch.export.export(module, inputs, strict=False)
        except Exception:
            parts = dict(module.named_modules())
            if not outputs or not parts.keys() >= set(outputs):
                raise
            with _ending_after(module, {parts[name] for name in outputs}):
                return torch.export.export(module, inputs, strict=False)


class _Reached(Exception):
    pass


@contextmanager
def _ending_after(module: nn.Module, parts: set[nn.Module]) -> Iterator[None]:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    results: dict[nn.Module, Any] = {}
    whole = module.forward

    def record(part: nn.Module, _: Any, result: Any) -> None:
        results[part] = result
        if len(results) == len(parts):
            raise _Reached

    def forward(*inputs: Tensor) -> list[Any]:
        running = cast(Any, get_proxy_mode()).tracer.module_stack
        depth = len(running)
        with suppress(_Reached):
            whole(*inputs)
        while len(running) > depth:  # The tracer does not expect a module to raise.
            running.popitem()
        return list(results.values())

    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(part.register_forward_hook(record))
        stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


def as_float32(module: nn.Module) -> nn.Module:
    """Return the module itself if it is float32 and on the CPU, and else a copy that is."""
    tensors = chain(module.parameters(), module.buffers())
    if all(t.is_cpu and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors):
        return module
    return copy_module(module).cpu().float()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in eval mode, and afterwards each of its parts back in the mode that it had."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
    except NotImplementedError as error:
        raise EdgepackError(
            "this module came from ExportedProgram.module() and has no eval mode; "
            "save the program with torch.export.save and give edgepack the .pt2 file"
        ) from error
    try:
        yield
    finally:
        module.train(modes[0][1])
        for part, training in modes:
            part.training = training


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter, which logs and prints graphs on failure, and skip its slow stack traces."""
    level, traces = logging.root.manager.disable, fx.config.do_not_emit_stack_traces
    logging.disable(logging.ERROR)
    fx.config.do_not_emit_stack_traces = True
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
        fx.config.do_not_emit_stack_traces = traces


def _explain(error: Exception, module: nn.Module, inputs: tuple[Tensor, ...]) -> EdgepackError:
    """Tell a model that cannot run on these shapes from one that runs but cannot be exported."""
    if any(hasattr(part, "_packed_params") for part in module.modules()):
        return EdgepackError(
            "the model is quantised as an eager int8 module, whose packed weights cannot be traced. Give the "
            "module as it was before torch.ao.quantization.convert if it came from prepare_qat, or export "
            "it with torch.onnx.export(model, (example,), 'model.onnx', dynamo=False)"
        )
    if isinstance(error, EdgepackError):
        return error
    try:
        module(*inputs)
    except Exception as plain:
        shapes = " and ".join(",".join(map(str, x.shape)) for x in inputs)
        return EdgepackError(
            f"the model does not run on an input of shape {shapes}: {_describe(plain, module)}\n"
            "Check --shape (batch,channels,height,width), or the example input."
        )
    if "DataDependent" in type(error).__name__:
        cause = _describe(error, module, "it depends on the input's values")
        return EdgepackError(
            f"the model has a dynamic shape or branch: {cause}\n"
            "edgepack compiles one fixed graph; move that step into your application, and end the model "
            "before it with --outputs SUBMODULE,..."
        )
    return EdgepackError(
        f"torch.export cannot trace the model: {_describe(error, module)}\n"
        "Keep forward() to tensor operations, with no .item(), .numpy() or TorchScript."
    )


def _describe(error: Exception, module: nn.Module, reason: str = "") -> str:
    """Return the error's first line, after the name of the innermost layer that it passed through."""
    names = {id(part): name for name, part in module.named_modules()}
    owners = [
        names.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    layer = next((f"in {owner}, " for owner in reversed(owners) if owner), "")
    return layer + (reason or str(error).strip().partition("\n")[0] or type(error).__name__)


def _read(exported: torch.export.ExportedProgram) -> Program:
    program = Program(in_eval_mode=True)
    tensors = {**exported.state_dict, **exported.constants}
    for spec in exported.graph_signature.input_specs:
        tensor = tensors.get(spec.target or "")
        if isinstance(tensor, Tensor):
            program.state[spec.arg.name] = (tensor, str(spec.target), isinstance(tensor, nn.Parameter))
    returned = _read_calls(program, exported.graph_module, "", {})
    program.outputs = [result.name for result in returned if isinstance(result, Ref)]
    return program


def _read_calls(program: Program, module: fx.GraphModule, prefix: str, bound: dict[str, Any]) -> list[Any]:
    """Add a graph's calls to the program, and return its results. `bound` maps its inputs to outer ones."""

    def refer(source: fx.Node) -> Any:
        return None if source.op == "get_attr" else bound.get(source.name, Ref(prefix + source.name))

    for node in module.graph.nodes:
        value, name = node.meta.get("val"), prefix + node.name
        if isinstance(value, Tensor):
            program.dtypes[name] = value.dtype
        if isinstance(value, Tensor) and all(type(size) is int for size in value.shape):
            program.layouts[name] = TensorLayout(tuple(value.shape), value.stride())
        if node.op == "placeholder" and not prefix and name not in program.state:
            program.inputs[name] = program.layouts[name].shape
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        target = str(node.target) if isinstance(node.target, torch._ops.OpOverload) else node.target.__name__
        args, kwargs = list(fx.map_arg(node.args, refer)), dict(fx.map_arg(node.kwargs, refer))
        items = {user.args[1]: user.name for user in node.users if user.target is operator.getitem}
        if target in BLOCKS:
            place = next(i for i, argument in enumerate(node.args) if isinstance(argument, fx.Node))
            block = getattr(module, node.args[place].target)
            inputs = [entry.name for entry in block.graph.find_nodes(op="placeholder")]
            returned = _read_calls(
                program, block, f"{name}/", dict(zip(inputs, args[place + 1 :], strict=True))
            )
            bound.update({item: returned[index] for index, item in items.items()})
            continue
        results: list[str | None] = [name]
        if isinstance(value, list | tuple):
            results = [prefix + items[index] if index in items else None for index in range(len(value))]
        stack = list(node.meta.get("nn_module_stack", {}).values())
        layer = node.meta.get("custom", {}).get(LAYER_ANNOTATION)
        program.calls.append(
            Call(target, args, kwargs, results, module_path(stack[-1][0]) if stack else "", layer)
        )
    results_of_graph: Any = module.graph.output_node().args[0]
    return list(fx.map_arg(results_of_graph, refer))
