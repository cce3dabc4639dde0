"""Open a .tflite file as a model, with the preprocessing, classes and task that the file shows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Graph, Shape, channels_first
from edgepack.graph.vocabulary import MAX_BYTES, require
from edgepack.importers.litert.detection import POST_PROCESS
from edgepack.importers.litert.graph import Importer, quantisation_of
from edgepack.importers.litert.metadata import Metadata, read_metadata
from edgepack.importers.litert.schema import DAMAGE, File, parse
from edgepack.models.inputs import RAW_PIXELS
from edgepack.models.model import Model
from edgepack.models.preprocessing import for_integers
from edgepack.models.rebuild import model_from_graph
from edgepack.models.source_preprocessing import from_onnx_metadata
from edgepack.util.errors import EdgepackError

_SIGNED_PIXELS = {"mean": (128 / 255,), "std": (1 / 255,)}


def read_model(path: Path, shapes: Sequence[Shape] | None, outputs: Sequence[str]) -> Model:
    try:
        require(path.stat().st_size <= MAX_BYTES, "it is over the limit of 2 GiB")
        file = parse(content := path.read_bytes())
        graph = Importer(file, outputs).run(shapes, str(path))
    except OSError as error:
        raise EdgepackError(f"cannot read {path}: {error.strerror}; check the path") from error
    except DAMAGE as error:
        raise EdgepackError(
            f"cannot read {path} as a LiteRT model: {error}. It is truncated or damaged, so fetch or convert "
            "it again."
        ) from error
    parts = _stated(read_metadata(file, content), channels_first(graph.shapes[graph.inputs[0]]))
    parts |= _for_input(file, parts) | ({} if outputs else _task(file, graph))
    return model_from_graph(graph, path.stem, preprocessing=Preprocessing(**parts) if parts else None)


def _stated(metadata: Metadata, shape: Shape) -> dict[str, Any]:
    """Return the parts of the preprocessing that the metadata gives. Its mean and std give real values."""
    own = from_onnx_metadata(metadata.entries, shape)
    parts = own.model_dump(exclude_unset=True) if own else {}
    if len(shape) == 4 and {len(metadata.mean), len(metadata.std)} <= {1, shape[1]}:
        with suppress(ValidationError):
            mean, std = (tuple(each / 255 for each in part) for part in (metadata.mean, metadata.std))
            parts = Preprocessing(mean=mean, std=std).model_dump(exclude_unset=True) | parts
    return ({"classes": metadata.labels} if metadata.labels else {}) | parts


def _for_input(file: File, stated: dict[str, Any]) -> dict[str, Any]:
    """Return the mean and std that give an 8-bit input its integers.

    As in TensorFlow's own libraries, a uint8 input takes pixels as they are. Ultralytics quantises them.
    """
    tensor, is_ultralytics = file.inputs[0], stated.get("mean") == (0,) and stated.get("std") == (1,)
    quantisation = quantisation_of(tensor)
    if quantisation and "mean" in stated and (tensor.dtype == "int8" or is_ultralytics):
        return for_integers(stated["mean"], stated["std"], quantisation.scale, quantisation.zero)
    by_type = {"uint8": RAW_PIXELS.model_dump(include={"mean", "std"}), "int8": _SIGNED_PIXELS}
    return by_type.get(tensor.dtype, {}) if len(tensor.sizes) == 4 else {}


def _task(file: File, graph: Graph) -> dict[str, Any]:
    """Return the task, if the operator that gives the outputs shows it."""
    last = [each for each in file.operators if not set(each.outputs).isdisjoint(file.outputs)]
    if [each.name for each in last] == [POST_PROCESS] and set(last[0].outputs) == set(file.outputs):
        return {"task": "ssd"}
    shape = graph.shapes[graph.outputs[0]]
    is_map = len(shape) == 3 and shape[0] == 1 and min(shape[1:]) > 1
    return {"task": "segment"} if is_map and [each.name for each in last] == ["ARG_MAX"] else {}
