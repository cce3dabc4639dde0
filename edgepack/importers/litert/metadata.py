"""Read what a .tflite file says of its pictures and classes.

TensorFlow's tools store a second flatbuffer, and append the label files as a zip archive. Ultralytics appends
its own metadata in the same way. No package offers that schema without TensorFlow's or MediaPipe's libraries,
so its few fields are read by their numbers in `metadata_schema.fbs`.
"""

import ast
import io
import json
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from edgepack.importers.litert.schema import DAMAGE, File

_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_NORMALISATION, _LABELS = 1, (2, 3)
_MAX_ENTRIES, _MAX_TEXT_BYTES = 64, 8 << 20
_ULTRALYTICS = ("metadata.json", "temp_meta.txt")
_UNREADABLE = (*DAMAGE, zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError)


@dataclass
class Metadata:
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    """The mean and std apply to pixels from 0 to 255."""
    labels: list[str] = field(default_factory=list)
    entries: dict[str, str] = field(default_factory=dict)
    """These are Ultralytics' keys, as it writes them into an ONNX file."""


def _offset(table: Table, number: int) -> int:
    return table.Offset(4 + 2 * number)


def _tables(table: Table, number: int) -> list[Table]:
    count = min(table.VectorLen(at), _MAX_ENTRIES) if (at := _offset(table, number)) else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(at) + 4 * index)) for index in range(count)]


def _byte(table: Table, number: int) -> int:
    return table.GetSlot(4 + 2 * number, 0, number_types.Uint8Flags)


def _normalisation(tensor: Table) -> list[list[float]]:
    for unit in _tables(tensor, _PROCESS_UNITS):
        if _byte(unit, 0) == _NORMALISATION:
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _offset(unit, 1)))
            places = _offset(options, 0), _offset(options, 1)
            return [
                options.GetVectorAsNumpy(number_types.Float32Flags, at)[:8].tolist() for at in places if at
            ]
    return [[], []]


def _text(content: bytes, name: str) -> str:
    with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(name) as file:
        return file.read(_MAX_TEXT_BYTES).decode("utf-8-sig")


def read_metadata(file: File, content: bytes) -> Metadata:
    """Return what can be read. LiteRT runs a model whatever the state of its metadata."""
    found = Metadata()
    with suppress(*_UNREADABLE):
        stored = file.metadata["TFLITE_METADATA"]
        graph = _tables(Table(stored, encode.Get(packer.uoffset, stored, 0)), _SUBGRAPHS)[0]
        found.mean, found.std = _normalisation(_tables(graph, _INPUTS)[0])
        listed = [each for output in _tables(graph, _OUTPUTS) for each in _tables(output, _FILES)]
        for labels in [each for each in listed if _byte(each, 2) in _LABELS][:1]:
            text = _text(content, labels.String(labels.Pos + _offset(labels, 0)).decode())
            found.labels = [line.strip() for line in text.rstrip().splitlines()]
    for name in _ULTRALYTICS:
        with suppress(*_UNREADABLE):
            text = _text(content, name)
            entries = json.loads(text) if name.endswith(".json") else ast.literal_eval(text)
            found.entries = {str(key): str(value) for key, value in entries.items()}
    return found
