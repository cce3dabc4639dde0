"""Open a model by any of its names: the zoo, timm, Python code, and .epk, .pt2, .onnx and .tflite files."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.graph.graph import Shape, channels_first
from edgepack.importers import pt2
from edgepack.importers.capture import as_float32, capture
from edgepack.importers.ends import OutputNames, parse_outputs
from edgepack.importers.reparametrised import baked, copy_module
from edgepack.importers.shapes import parse_shapes
from edgepack.models import epk, foreign, hub, timm_models
from edgepack.models.checkpoints import load_weights
from edgepack.models.heads import as_movenet
from edgepack.models.input_drift import with_confirmed_normalisation
from edgepack.models.inputs import RAW_PIXELS, picture_shape
from edgepack.models.model import Model, fingerprint
from edgepack.models.options import with_preprocessing
from edgepack.models.preprocessing import norms_never_saw_data
from edgepack.models.qat import as_integer_model, with_fixed_quantisers
from edgepack.models.rebuild import RebuiltModule, model_from_graph, with_graph
from edgepack.models.resizing import for_shape, with_input_size
from edgepack.models.source_preprocessing import from_onnx_metadata, with_timm_config
from edgepack.models.usercode import import_object, names_code, running
from edgepack.models.zoo import ZOO
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath

ModelSource = StrPath | nn.Module | Model
ShapeSource = str | Sequence[Any]

_EXPORTS = (".pt2", ".onnx", ".tflite", ".lite")
_CHECKPOINTS = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".bin", ".tar", ".pkl")


def load(
    model: ModelSource,
    *,
    weights: StrPath | None = None,
    shape: ShapeSource | None = None,
    outputs: OutputNames = None,
    preprocessing: PreprocessingSource = None,
) -> nn.Module:
    """Return an ordinary, trainable module in eval mode, which remembers its name and input shapes."""
    shapes = None if shape is None else parse_shapes(shape)
    opened = _open(model, weights, shapes, parse_outputs(outputs))
    if preprocessing:
        _require_shapes(opened)
    return with_preprocessing(opened, preprocessing).labelled_module()


def open_model(
    model: ModelSource,
    *,
    weights: StrPath | None = None,
    shape: ShapeSource | None = None,
    example_input: Any = None,
    outputs: OutputNames = None,
    preprocessing: PreprocessingSource = None,
) -> Model:
    """Open a model with known input shapes. `example_input` is a tensor or array, or one for each input."""
    shapes, takes_bytes = None if shape is None else parse_shapes(shape), False
    if example_input is not None:
        examples = example_input if isinstance(example_input, list | tuple) else [example_input]
        if not examples or not all(hasattr(example, "shape") for example in examples):
            raise EdgepackError("example_input must be a tensor, or a tuple with a tensor for each input")
        seen = parse_shapes([tuple(example.shape) for example in examples])
        if shapes not in (None, seen):
            raise EdgepackError(f"the shape {shapes} and the example input {seen} disagree; give only one")
        shapes, takes_bytes = seen, str(getattr(examples[0], "dtype", "")).endswith("uint8")
    opened = _open(model, weights, shapes, parse_outputs(outputs))
    _require_shapes(opened)
    if takes_bytes and not opened.preprocessing:
        opened = replace(opened, preprocessing=RAW_PIXELS)
    return with_preprocessing(opened, preprocessing)


def _require_shapes(model: Model) -> None:
    if not model.input_shapes:
        raise EdgepackError(
            f"the input shape of {model.name} is not known; give it as --shape 1,3,224,224, "
            "or in Python as example_input"
        )


def _open(
    source: ModelSource, weights: StrPath | None, shapes: list[Shape] | None, outputs: list[str]
) -> Model:
    # These are cut as they are read, since what follows the cut may be more than a graph can hold.
    exported = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _EXPORTS
    if isinstance(source, Model | nn.Module):
        model = source if isinstance(source, Model) else Model.of(_unwrap(source))
        if weights is not None:  # The caller's own module keeps its weights.
            model = replace(model, module=copy_module(model.module))
    elif isinstance(source, str | os.PathLike):
        model = _named(os.fspath(source), shapes, outputs, pretrained=weights is None)
        model.module.eval()
    else:
        raise EdgepackError(
            f"a {type(source).__name__} is not a model; give a torch.nn.Module, a zoo name or a file's path"
        )
    checkpoint = None if weights is None else Path(weights).expanduser()
    if checkpoint:
        model = replace(model, module=load_weights(model.module, checkpoint), random_weights=False, losses=())
    zoo_name = source if isinstance(source, str) and source in ZOO else None
    if configured := with_timm_config(model, checkpoint, zoo_name):
        model = configured
    elif zoo_name and checkpoint:
        model = with_confirmed_normalisation(model)
    if (module := as_float32(baked(with_fixed_quantisers(model.module)))) is not model.module:
        model = replace(model, module=module)
    # A file's reader has placed the shapes among its inputs, and may have left out some of those.
    if shapes and shapes != model.input_shapes and (not exported or len(shapes) == len(model.input_shapes)):
        model = _reshaped(model, shapes)
    model = _ended_at(model, outputs) if outputs and not exported else as_integer_model(model)
    return _with_fitting_classes(model) if outputs else model


def _ended_at(model: Model, outputs: list[str]) -> Model:
    _require_shapes(model)
    return with_graph(model, capture(model.module, model.input_shapes, outputs))


def _with_fitting_classes(model: Model) -> Model:
    """Clear a cut model's task, and keep its class names only if an output has room for their scores."""
    if not (steps := model.preprocessing):
        return model
    sizes = {size for name in model.graph.outputs for size in model.graph.shapes[name][1:]}
    # A detector's head puts a box, and perhaps one more score, before them.
    fits = steps.classes and any(len(steps.classes) + extra in sizes for extra in (0, 4, 5))
    changes = {"classes": steps.classes if fits else None, "task": None}
    return replace(model, preprocessing=steps.model_copy(update=changes))


def _unwrap(module: nn.Module) -> nn.Module:
    while (
        isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        or "_orig_mod" in module._modules
    ):
        module = next(module.children())
    return module


def _reshaped(model: Model, shapes: list[Shape]) -> Model:
    """Return the model for other input shapes. One that came from a file has its graph worked out anew."""
    if not model.input_shapes:
        return replace(model, input_shapes=shapes, losses=())
    old, new = picture_shape(model), channels_first(shapes[0])
    is_fixed = isinstance(model.module, RebuiltModule) and not model.module.takes_any_size
    if is_fixed and old and len(new) == 4 and old[1] == new[1] and old[2:] != new[2:]:
        model = with_input_size(model, new[2:])
        if model.input_shapes == shapes:
            return model
    steps = for_shape(model.preprocessing, model.input_shapes[0], shapes[0])
    return replace(model, input_shapes=shapes, preprocessing=steps, losses=())


def _named(spec: str, shapes: list[Shape] | None, outputs: list[str], pretrained: bool) -> Model:
    if spec in ZOO:
        return _from_zoo(spec, pretrained)
    if spec.startswith(timm_models.PREFIX):
        with seeded(0):
            return timm_models.from_timm(spec.removeprefix(timm_models.PREFIX), pretrained)
    path = Path(os.path.expanduser(spec))
    suffix = path.suffix.lower()
    if suffix in (".epk", *_EXPORTS):
        if not os.path.isfile(path):
            raise EdgepackError(f"there is no file {spec}; check the path")
        return _from_file(path, shapes, outputs)
    if names_code(spec):
        return _from_code(spec, pretrained)
    if kind := foreign.describe(path):
        raise EdgepackError(f"{spec} is {kind}")
    if suffix in _CHECKPOINTS:
        raise EdgepackError(
            f"{spec} looks like weights without a network; name the network and add --weights {spec}, "
            "or export the model with torch.export.save as a .pt2"
        )
    if suffix == ".py":
        raise EdgepackError(f"say which model in {spec} you mean, as {spec}:NAME")
    raise EdgepackError(
        f"unknown model {spec!r}; give one of {', '.join(ZOO)}, or timm:NAME, FILE.py:NAME, "
        "PACKAGE.MODULE:NAME, or an .epk, .pt2, .onnx or .tflite file"
    )


def _from_file(path: Path, shapes: list[Shape] | None, outputs: list[str]) -> Model:
    suffix = path.suffix.lower()
    if kind := foreign.describe(path):
        raise EdgepackError(f"{path} is {kind}")
    if suffix == ".epk":
        return epk.read(path)
    if suffix in (".tflite", ".lite"):
        from edgepack.models import litert_models  # Its schema is slow to import.

        return as_movenet(litert_models.read_model(path, shapes, outputs))
    if suffix == ".pt2":
        (graph, takes_bytes), metadata = pt2.read_graph(path, shapes, outputs), {}
    else:
        graph, takes_bytes, metadata = _onnx_reader().read_graph(path, shapes, outputs)
    preprocessing = from_onnx_metadata(metadata, channels_first(graph.shapes[graph.inputs[0]]))
    if takes_bytes:  # Whatever else it does to them is in its graph.
        scale = RAW_PIXELS.model_dump(include={"mean", "std"})
        preprocessing = (preprocessing or RAW_PIXELS).model_copy(update=scale)
    return as_movenet(model_from_graph(graph, path.stem, preprocessing=preprocessing))


def _onnx_reader() -> ModuleType:
    if importlib.util.find_spec("onnx") is None:
        raise EdgepackError("reading .onnx files needs the onnx package: pip install 'edgepack[onnx]'")
    return importlib.import_module("edgepack.importers.onnx_file")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch in the block, so that random weights repeat and builds are cached. Restore it after."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _from_zoo(name: str, pretrained: bool) -> Model:
    entry = ZOO[name]
    with seeded(0):
        module = entry.create()
    if pretrained and entry.pretrained:
        module.load_state_dict(entry.pretrained())
    preprocessing = entry.preprocessing if pretrained else entry.weights_preprocessing
    if pretrained and entry.is_imagenet:
        preprocessing = preprocessing.model_copy(update={"classes": hub.imagenet_classes()})
    return Model(module, [entry.input_shape], name, entry.pretrained is None, preprocessing)


def _from_code(spec: str, check_weights: bool) -> Model:
    with running(spec), seeded(0):
        target = import_object(spec)
        made = callable(target) and not isinstance(target, nn.Module)
        module = target() if made else target
        if not isinstance(module, nn.Module):
            raise EdgepackError(f"{spec} gives a {type(module).__name__}, not a torch.nn.Module")
        model = Model.of(_unwrap(module))
        if model.input_shapes:  # It came from edgepack.load, and knows what it is.
            return model
        random = check_weights and _untrained(module, target if made else None)
    return replace(model, name=spec.rpartition(":")[2], random_weights=random)


def _untrained(module: nn.Module, create: Callable[[], nn.Module] | None) -> bool:
    """Return whether the batch norms never saw data, or the weights differ under another seed."""
    if norms_never_saw_data(module):
        return True
    with seeded(1):
        return create is not None and fingerprint(create()) != fingerprint(module)


def save(model: Any, path: StrPath, example_input: Any = None, *, latents: bool = False) -> None:
    """Write a model as an .epk. `example_input` gives the input shapes, unless edgepack loaded the model.

    With `latents`, binary layers keep their latent weights, so that training can go on from the file.
    """
    if Path(path).suffix.lower() != ".epk":
        raise EdgepackError(f"cannot save a model as {path}: the name must end in .epk")
    epk.write_current(open_model(model, example_input=example_input), path, latents)
