"""Read the archives of `torch.export.save` as data.

`torch.export.load` unpickles entries and evaluates expressions from the file, so it is never called. The
graph is JSON and the tensors are raw bytes; the sample inputs, which are a pickle, are not needed.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgepack.graph.graph import Graph, Shape
from edgepack.graph.vocabulary import MAX_BYTES, MAX_ELEMENTS, Unsupported, require
from edgepack.importers.aten import BLOCKS, Call, Program, Ref, TensorLayout, module_path, translate
from edgepack.importers.shapes import fix_input_shapes
from edgepack.util.errors import EdgepackError

SCHEMA_MAJOR = 8
MAX_JSON_BYTES = 64 << 20

# The enumerations of torch._export.serde.schema, which takes seconds to import.
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
_EXPORT_AGAIN = "export it again with torch.export.save in PyTorch 2.9 or later, from plain tensors"

Json = dict[str, Any]


def read_graph(
    path: Path, shapes: Sequence[Shape] | None = None, outputs: Sequence[str] = ()
) -> tuple[Graph, bool]:
    """Return the graph, and whether its first input is bytes. `shapes` fixes the inputs' dynamic axes."""
    try:
        with zipfile.ZipFile(path) as archive:
            program = _Reader(archive, path).read(shapes)
        graph = translate(program, str(path), outputs)
        return graph, program.dtypes[next(iter(program.inputs))] == torch.uint8
    except OSError as error:
        raise EdgepackError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, Unsupported, MemoryError),
        *(LookupError, TypeError, ValueError, AttributeError, RuntimeError),  # JSON of another structure
    ) as error:
        raise EdgepackError(f"{path} is damaged, or is not a .pt2 file ({error}); {_EXPORT_AGAIN}") from error


def _sizes(entries: list[Json]) -> list[int | None]:
    return [entry.get("as_int") for entry in entries]


def _module(stack: str) -> str:
    """Return the last path in `key,path,type;...`. A path may hold commas, but its key then holds as many."""
    fields = stack.rpartition(";L__self__")[2].split(",")[:-1]
    return module_path(",".join(fields[len(fields) // 2 :]))


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self.archive, self.path = archive, path
        self.program = Program()
        self.storages: dict[str, bytearray] = {}
        self.elements = 0
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise EdgepackError(f"{path} unpacks to over 2 GiB, the limit for a model; check the path")
        graphs = [name for name in archive.namelist() if name.endswith("/models/model.json")]
        if not graphs:
            raise EdgepackError(
                f"{path} is damaged, or holds no program that edgepack can read; {_EXPORT_AGAIN}"
            )
        self.root = graphs[0].removesuffix("models/model.json")

    def json(self, name: str) -> Json:
        require(self.archive.getinfo(self.root + name).file_size <= MAX_JSON_BYTES, f"{name} is over 64 MiB")
        return json.loads(self.archive.read(self.root + name))

    def pickled(self, what: str) -> EdgepackError:
        return EdgepackError(
            f"{self.path} stores {what} as a pickle, which could run code when loaded; {_EXPORT_AGAIN}"
        )

    def payloads(self, folder: str) -> dict[str, Json]:
        config = f"data/{folder}/model_{folder}_config.json"
        if self.root + config not in self.archive.namelist():
            raise self.pickled(f"its {folder}")
        entries = self.json(config)["config"]
        for name, entry in entries.items():
            if entry["use_pickle"]:
                raise self.pickled(name)
            entry["path_name"] = f"{self.root}data/{folder}/{entry['path_name']}"
        return entries

    def tensor(self, entry: Json) -> Tensor:
        name, meta = entry["path_name"], entry["tensor_meta"]
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        self.elements += abs(prod(sizes))
        require(self.elements <= MAX_ELEMENTS, "its weights are over the limit of 2 GiB")
        require(meta["dtype"] in DTYPES, "a tensor is complex or quantised")
        if not prod(sizes):
            return torch.zeros(sizes, dtype=DTYPES[meta["dtype"]])
        if name not in self.storages:
            self.storages[name] = bytearray(self.archive.read(name))
        flat = torch.frombuffer(self.storages[name], dtype=DTYPES[meta["dtype"]])
        return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])

    def read(self, shapes: Sequence[Shape] | None) -> Program:
        exported, program = self.json("models/model.json"), self.program
        if (major := exported["schema_version"]["major"]) != SCHEMA_MAJOR:
            raise EdgepackError(
                f"{self.path} has export schema {major}, and edgepack reads {SCHEMA_MAJOR}; "
                f"export it again with PyTorch {torch.__version__}"
            )
        payloads = self.payloads("weights") | self.payloads("constants")
        graph, signature = exported["graph_module"]["graph"], exported["graph_module"]["signature"]
        inputs: dict[str, list[int | None]] = {}
        for spec in signature["input_specs"]:
            ((kind, body),) = spec.items()
            if kind in ("parameter", "buffer", "tensor_constant"):
                label = body[f"{kind}_name"]
                program.state[body["arg"]["name"]] = (
                    self.tensor(payloads[label]),
                    label,
                    kind == "parameter",
                )
            elif kind != "constant_input":
                require(kind == "user_input" and "as_tensor" in body["arg"], "an input is not a tensor")
                name = body["arg"]["as_tensor"]["name"]
                meta = graph["tensor_values"][name]
                inputs[name] = _sizes(meta["sizes"])
                if meta["dtype"] not in DTYPES:
                    program.refusals.append(("an input that is complex or quantised", name))
        program.inputs = fix_input_shapes(inputs, shapes, program.refusals)
        for name, shape in program.inputs.items():
            for size, axis in zip((shape or ())[1:], graph["tensor_values"][name]["sizes"][1:], strict=False):
                self.require_in_range(size, axis, exported["range_constraints"])
        self.read_calls(graph, "", {})
        for spec in signature["output_specs"]:
            ((kind, body),) = spec.items()
            if kind == "user_output" and "as_tensor" in body["arg"]:
                program.outputs.append(body["arg"]["as_tensor"]["name"])
            elif kind == "parameter_mutation":
                program.refusals.append(("a parameter that changes on every run", body["parameter_name"]))
            elif kind == "buffer_mutation" and not body["buffer_name"].endswith(
                ("running_mean", "running_var", "num_batches_tracked")
            ):
                program.refusals.append(("a buffer that changes on every run", body["buffer_name"]))
        return program

    def require_in_range(self, size: int, axis: Json, ranges: Json) -> None:
        """Raise for a size outside the traced range, where the model's code may take another branch."""
        symbol = re.match(r"Symbol\('(\w+)'", axis.get("as_expr", {}).get("expr_str", ""))
        bounds = ranges.get(symbol[1], {}) if symbol else {}
        least, most = bounds.get("min_val") or 0, bounds.get("max_val") or MAX_ELEMENTS
        if not least <= max(size, 2) <= most:  # The exporter's least of 2 admits 1.
            raise EdgepackError(
                f"{self.path} was exported for sizes from {least} to {most}, and --shape has {size}; "
                "export it again for that size"
            )

    def read_calls(self, graph: Json, prefix: str, bound: dict[str, Any]) -> None:
        """Add a graph's calls. `bound` maps nested inputs to outer values, and `prefix` keeps names apart."""
        for name, meta in graph["tensor_values"].items():
            sizes, strides = _sizes(meta["sizes"]), _sizes(meta["strides"])
            self.program.dtypes[prefix + name] = DTYPES.get(meta["dtype"], torch.complex64)
            if None not in sizes + strides:
                self.program.layouts[prefix + name] = TensorLayout(tuple(sizes), tuple(strides))  # type: ignore[arg-type]
        for node in graph["nodes"]:
            arguments = [(entry["name"], _argument(entry["arg"], prefix, bound)) for entry in node["inputs"]]
            outputs = [_argument(output, prefix, {}) for output in node["outputs"]]
            outputs = [
                item for output in outputs for item in (output if isinstance(output, list) else [output])
            ]
            results = [output.name if isinstance(output, Ref) else None for output in outputs]
            module = _module(node["metadata"].get("nn_module_stack", ""))
            target = node["target"]
            if target.endswith(BLOCKS):
                self.inline([value for _, value in arguments], results, module)
            elif target.startswith("torch.ops.") and not target.startswith("torch.ops.higher_order."):
                self.program.calls.append(
                    Call(target.removeprefix("torch.ops."), [], dict(arguments), results, module)
                )
            else:
                values = [value for _, value in arguments]
                self.program.calls.append(Call(target.rpartition(".")[2], values, {}, results, module))

    def inline(self, arguments: list[Any], results: list[str | None], module: str) -> None:
        place = next(index for index, argument in enumerate(arguments) if isinstance(argument, dict))
        graph, prefix = arguments[place]["graph"], f"{len(self.program.calls)}/"
        names = [_argument(entry, "", {}).name for entry in graph["inputs"]]
        bound = dict(zip(names, arguments[place + 1 :], strict=True))
        self.read_calls(graph, prefix, bound)
        for result, output in zip(results, graph["outputs"], strict=True):
            value = _argument(output, prefix, bound)
            self.program.calls.append(Call("aten.alias.default", [value], {}, [result], module))


def _argument(argument: Json, prefix: str, bound: dict[str, Any]) -> Any:
    ((kind, value),) = argument.items()
    match kind:
        case "as_tensor" | "as_name":
            name = value["name"] if kind == "as_tensor" else value
            return bound.get(name, Ref(prefix + name))
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _argument(value, prefix, bound)
        case "as_tensors":
            return [_argument({"as_tensor": item}, prefix, bound) for item in value]
        case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
            return [_argument(item, prefix, bound) for item in value]
        case "as_float":
            return float(value)  # infinities are spelled as text
        case "as_floats":
            return [float(item) for item in value]
        case "as_scalar_type":
            return DTYPES.get(value, torch.complex64)
        case "as_none" | "as_device" | "as_layout":
            return None
        case "as_memory_format":
            return torch.contiguous_format
    return value
