"""Write and read .epk files: checksummed models that load without their class. See docs/formats.md."""

import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from io import BufferedReader
from math import prod
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt
from torch import Tensor, nn

from edgepack.formats.accuracy import AccuracyLoss
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph import packed as dct
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.integer.form import is_quantised
from edgepack.graph.stored import check_stored
from edgepack.graph.vocabulary import (
    MAX_AXES,
    MAX_BYTES,
    MAX_ELEMENTS,
    Unsupported,
    Use,
    check_shape,
    output_shape,
    require,
)
from edgepack.graph.writer import MAX_NODES
from edgepack.importers.capture import capture
from edgepack.models import latents
from edgepack.models.coding import (
    DCT,
    DCT_INT8,
    Coded,
    remember_coding,
    remembered_coding,
    remembered_count,
    with_packing,
)
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.util.dtype import BIT, FLOAT32, DType
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, replacing
from edgepack.util.progress import note
from edgepack.util.validation import validate

VERSION = 3
"""Version 2 added `quantise` and weights in fewer bits, and 3 wide weights, `losses`, `shrinks`,
`_NEW_IN_NODES` and `_NEW_TASKS`. A model is written as the earliest version that holds it."""
_NEW_TASKS = ("pose", "regress", "embed", "image", "yolox")
_NEW_IN_NODES = {"layer_norm", "sum_fraction", "as_rows", "bicubic"}
MAGIC = b"\x89EPK\r\n\x1a\n"
HEADER = struct.Struct("<8sIIQ32s")
"""The header holds the magic, the version, the bytes of manifest and payload, and the SHA-256 of both."""
MAX_MANIFEST_BYTES = 16 << 20


def _decode_plain(name: str, streams: list[Tensor], shape: Shape) -> Tensor:
    found = [(s.dtype, s.shape) for s in streams]
    require(found == [(getattr(torch, name), shape)], f"it is not {name} of its shape")
    return streams[0]


def _decode_bits(streams: list[Tensor], shape: Shape) -> Tensor:
    count = prod(shape)
    require(
        [(s.dtype, s.shape) for s in streams] == [(torch.uint8, (BIT.nbytes(count),))], "its bits do not fit"
    )
    return torch.from_numpy(
        np.unpackbits(streams[0].numpy(), count=count, bitorder="little").view(bool)
    ).view(shape)


def _decode_latent(streams: list[Tensor], shape: Shape) -> Tensor:
    found = [(s.dtype, s.shape) for s in streams[1:]]
    require(found == [(torch.uint8, shape)] and len(shape) == 4, "its latent weights do not fit")
    return _decode_bits(streams[:1], shape)


_PLAIN = ("float32", "float16", "int8", "int16")
DECODERS: dict[str, Callable[[list[Tensor], Shape], Tensor]] = {
    **{name: partial(_decode_plain, name) for name in _PLAIN},
    "bits": _decode_bits,
    "latent": _decode_latent,
    DCT: dct.decode,
    DCT_INT8: dct.decode_qvalues,
}
"""A decoder raises `Unsupported` for streams that do not make a tensor of the given shape."""


def _encode(tensor: Tensor) -> Coded:
    if DType.of(tensor.dtype) == BIT:
        return Coded("bits", [torch.from_numpy(np.packbits(tensor.numpy(), axis=None, bitorder="little"))])
    return Coded(DType.of(tensor.dtype).name, [tensor])


_Name = Annotated[str, Field(max_length=1024)]
_Names = Annotated[list[_Name], Field(max_length=MAX_NODES, fail_fast=True)]
_Shape = Annotated[list[StrictInt], Field(max_length=MAX_AXES, fail_fast=True)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _TensorEntry(_Entry):
    key: _Name
    shape: _Shape
    encoding: _Name
    streams: _Names


class _NodeEntry(_Entry):
    op: _Name
    layer: _Name
    inputs: _Names
    output: _Name
    shape: _Shape
    attrs: dict[str, Any]
    tensors: dict[str, _Name]


class _InputEntry(_Entry):
    name: _Name
    shape: _Shape


class _Manifest(_Entry):
    name: _Name
    random_weights: StrictBool
    preprocessing: Preprocessing | None
    losses: tuple[AccuracyLoss, ...] = Field((), max_length=1000)
    inputs: list[_InputEntry] = Field(min_length=1, max_length=MAX_NODES, fail_fast=True)
    outputs: _Names = Field(min_length=1)
    nodes: list[_NodeEntry] = Field(max_length=MAX_NODES, fail_fast=True)
    tensors: list[_TensorEntry] = Field(max_length=4 * MAX_NODES, fail_fast=True)


def _binary_keys(graph: Graph) -> dict[str, str]:
    return {node.layer: node.tensors["weight"] for node in graph.nodes if node.op == "binary_conv2d"}


def _with_latents(module: nn.Module, graph: Graph) -> dict[str, Coded]:
    keys = _binary_keys(graph)
    return {
        keys[name]: Coded("latent", [*_encode(graph.tensors[keys[name]]).streams, latents.magnitudes(weight)])
        for name, weight in latents.latent_weights(module).items()
        if name in keys
    }


def write_current(model: Model, path: StrPath, keep_latents: bool = False) -> None:
    # Captured afresh: the module may have been trained since `model.graph` was taken.
    graph = capture(model.module, model.input_shapes)
    coded = remembered_coding(model.module, graph)
    write(model, graph, path, coded | (_with_latents(model.module, graph) if keep_latents else {}))
    if (changed := remembered_count(model.module) - len(coded)) > 0:
        note(f"{changed} packed tensor(s) changed and are saved as float32; --method dct packs them again.")


def write(model: Model, graph: Graph, path: StrPath, coded: Mapping[str, Coded] | None = None) -> None:
    parts = serialise(model, graph, path, coded)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(parts)


def _node_entry(graph: Graph, node: Node) -> dict[str, Any]:
    fields = {name: value for name, value in vars(node).items() if name in _NodeEntry.model_fields}
    return fields | {"shape": graph.shapes[node.output]}


def serialise(model: Model, graph: Graph, path: StrPath, coded: Mapping[str, Coded] | None) -> list[bytes]:
    """Return the header, manifest and payload. `coded` has, by key, the tensors with their own encoding."""
    try:
        types = {graph.input_dtype, *(node.dtype for node in graph.nodes)}
        require(types == {FLOAT32}, "an .epk holds only a model whose values are float32")
        for node in graph.nodes:
            check_stored(graph, node)
    except Unsupported as error:
        raise EdgepackError(f"cannot save {path}: {error}") from error
    streams: dict[int, tuple[str, Tensor]] = {}
    tensors = []
    for key, tensor in graph.tensors.items():
        stored = (coded or {}).get(key) or _encode(tensor)
        # A stream that several tensors use, such as a codebook, is stored once.
        names = [streams.setdefault(id(s), (str(len(streams)), s))[0] for s in stored.streams]
        tensors.append({"key": key, "shape": tensor.shape, "encoding": stored.encoding, "streams": names})
    manifest = {
        "name": model.name,
        "random_weights": model.random_weights,
        "preprocessing": model.preprocessing and model.preprocessing.model_dump(),
        "inputs": [{"name": name, "shape": graph.shapes[name]} for name in graph.inputs],
        "outputs": graph.outputs,
        "nodes": [_node_entry(graph, node) for node in graph.nodes],
        "tensors": tensors,
    }
    if model.losses:
        manifest["losses"] = [loss.model_dump() for loss in model.losses]
    text = json.dumps(manifest, separators=(",", ":")).encode()
    if len(text) > MAX_MANIFEST_BYTES or sum(t.numel() for t in graph.tensors.values()) > MAX_ELEMENTS:
        raise EdgepackError(f"cannot save {path}: an .epk holds at most 2 GiB of weights and 16 MiB of graph")
    validate(_Manifest, json.loads(text), Path(path), "an .epk file")  # Write nothing that would not load.
    packed, payload = zlib.compress(text, 9), safetensors.torch.save(dict(streams.values()))
    digest = hashlib.sha256(packed)
    digest.update(payload)
    steps = model.preprocessing
    is_new = model.losses or (steps and (steps.shrinks or steps.task in _NEW_TASKS))
    is_new = is_new or any(
        _NEW_IN_NODES & {node.op, node.attrs.get("mode"), *node.attrs} for node in graph.nodes
    )
    is_new = is_new or any(tensor.dtype == torch.int16 for tensor in graph.tensors.values())
    version = VERSION if is_new else 2 if is_quantised(graph) else 1
    return [HEADER.pack(MAGIC, version, len(packed), len(payload), digest.digest()), packed, payload]


def read(path: Path) -> Model:
    try:
        with path.open("rb") as file:
            manifest_bytes = _check_envelope(file, path)
            manifest = _parse_manifest(file.read(manifest_bytes), path)
            graph = _check_structure(manifest)
            coded = _decode_tensors(manifest, file.read(), graph, path)
        model = model_from_graph(graph, manifest.name, manifest.random_weights, manifest.preprocessing)
        model.losses = manifest.losses
        if sizes := {
            key: coded.pop(key).streams[1] for key in list(coded) if coded[key].encoding == "latent"
        }:
            pairs = zip(_binary_keys(model.graph), _binary_keys(graph).values(), strict=False)
            found = {n: latents.from_magnitudes(graph.tensors[k], sizes[k]) for n, k in pairs if k in sizes}
            latents.restore(model.module, found)
        if coded:
            remember_coding(model.module, ((graph.tensors[key], stored) for key, stored in coded.items()))
            model.graph = with_packing(model.graph, model.module)
        return model
    except OSError as error:
        raise EdgepackError(f"cannot read {path}: {error.strerror}; check the path") from error
    except MemoryError as error:
        raise EdgepackError(f"there is not enough memory to load {path}; free some and try again") from error
    except Unsupported as error:
        raise EdgepackError(f"{path} is damaged: {error}. Copy or save the model again.") from error


def _check_envelope(file: BufferedReader, path: Path) -> int:
    """Check sizes and checksum in constant memory. Seek to the manifest, and return its size in bytes."""
    header = file.read(HEADER.size)
    if not header.startswith(MAGIC):
        raise EdgepackError(f"{path} is not an .epk file; `edgepack compress` and edgepack.save write those")
    require(len(header) == HEADER.size, "it ends inside its header")
    _, version, manifest_bytes, payload_bytes, checksum = HEADER.unpack(header)
    if not 1 <= version <= VERSION:
        raise EdgepackError(
            f"{path} has format version {version}, and this edgepack reads up to {VERSION}; upgrade it"
        )
    require(manifest_bytes <= MAX_MANIFEST_BYTES, "its graph is over the limit of 16 MiB")
    require(payload_bytes <= MAX_BYTES + MAX_MANIFEST_BYTES, "its weights are over the limit of 2 GiB")
    expected, actual = HEADER.size + manifest_bytes + payload_bytes, path.stat().st_size
    require(actual == expected, f"it has {actual:,} bytes, where its header says {expected:,}")
    digest = hashlib.file_digest(file, "sha256")
    require(digest.digest() == checksum, "its checksum does not match")
    file.seek(HEADER.size)
    return manifest_bytes


def _parse_manifest(packed: bytes, path: Path) -> _Manifest:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(packed, MAX_MANIFEST_BYTES + 1)
        require(inflater.eof, "its graph is incomplete, or over the limit of 16 MiB")
        return validate(_Manifest, json.loads(text), path, "an .epk file")
    except (zlib.error, ValueError, RecursionError) as error:
        raise Unsupported("its graph is not compressed JSON") from error


def _check_structure(manifest: _Manifest) -> Graph:
    """Check every node by the rules of the vocabulary, and return the graph without its tensors."""
    tensors = {entry.key: check_shape(entry.shape) for entry in manifest.tensors}
    require(len(tensors) == len(manifest.tensors), "two tensors have one name")
    require(sum(map(prod, tensors.values())) <= MAX_ELEMENTS, "its weights are over the limit of 2 GiB")
    shapes = {entry.name: check_shape(entry.shape) for entry in manifest.inputs}
    require(len(shapes) == len(manifest.inputs), "two inputs have one name")
    nodes = []
    for entry in manifest.nodes:
        try:
            require(entry.output not in shapes, "it overwrites an earlier value")
            require(all(name in shapes for name in entry.inputs), "it reads a value that nothing has written")
            require(all(key in tensors for key in entry.tensors.values()), "one of its tensors is missing")
            roles = {role: tensors[key] for role, key in entry.tensors.items()}
            use = Use(
                entry.op,
                [shapes[name] for name in entry.inputs],
                entry.attrs,
                roles,
                check_shape(entry.shape),
            )
            require(output_shape(use) == use.stated, "its output has the wrong shape")
        except Unsupported as error:
            raise Unsupported(f"in layer {entry.layer!r} ({entry.op!r}), {error}") from error
        shapes[entry.output] = use.stated
        nodes.append(
            Node(entry.op, entry.layer, tuple(entry.inputs), entry.output, entry.attrs, entry.tensors)
        )
    written = {node.output for node in nodes if node.op != "constant"}
    require(len(written & set(manifest.outputs)) == len(manifest.outputs), "an output is not computed")
    return Graph([entry.name for entry in manifest.inputs], manifest.outputs, nodes, shapes, {})


def _decode_tensors(manifest: _Manifest, payload: bytes, graph: Graph, path: Path) -> dict[str, Coded]:
    """Decode the tensors into the graph. Return the streams that could not be coded again from the values."""
    try:
        streams = safetensors.torch.load(payload)
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise Unsupported(f"its weights cannot be read ({error})") from error
    tensors, coded = graph.tensors, {}
    for entry in manifest.tensors:
        if entry.encoding not in DECODERS:
            raise EdgepackError(f"{path} stores weights as {entry.encoding!r}, which needs a newer edgepack")
        try:
            require(all(name in streams for name in entry.streams), "its data is missing")
            stored = Coded(entry.encoding, [streams[name] for name in entry.streams])
            tensors[entry.key] = DECODERS[entry.encoding](stored.streams, tuple(entry.shape))
            if entry.encoding not in (*_PLAIN, "bits"):
                coded[entry.key] = stored
        except Unsupported as error:
            raise Unsupported(f"in tensor {entry.key!r}, {error}") from error
    for node in graph.nodes:
        check_stored(graph, node)
    return coded
