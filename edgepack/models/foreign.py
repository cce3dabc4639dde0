"""Recognise model files that edgepack does not read, and say how to convert each.

Only names and bytes are looked at. Nothing is unpickled.
"""

import zipfile
from contextlib import suppress
from pathlib import Path

_FROM_SOURCE = "export the network that it was made from as an .onnx or .pt2 file"
_FROM_PYTHON = "name its class as FILE.py:NAME and save its state_dict() for --weights"
_EXPORT = "torch.export.save(torch.export.export(model.eval(), (example,)), 'model.pt2')"
_TF2ONNX = "convert it with `python -m tf2onnx.convert {} --inputs-as-nchw INPUT --output model.onnx`"

_TORCHSCRIPT = (
    "a TorchScript program, which holds code; if you trust it, convert it with "
    f"torch.onnx.export(torch.jit.load(path), (example,), 'model.onnx', dynamo=False), or {_FROM_PYTHON}"
)
_MODULE = (
    "a whole pickled module, and loading that could run code; if you trust it, load it in Python "
    f"and save it with {_EXPORT}, or {_FROM_PYTHON}"
)
_ULTRALYTICS = (
    "a checkpoint of Ultralytics, and loading that could run code; if you trust it, "
    "run `yolo export format=onnx model=FILE`, and give the .onnx file"
)
_KERAS = "a Keras model; load it in Keras and call model.export('model.onnx', format='onnx')"
_SAVED_MODEL = f"a TensorFlow SavedModel; {_TF2ONNX.format('--saved-model FOLDER')}"
_EXECUTORCH = "an ExecuTorch program; save the exported program that it was made from with torch.export.save"
_NCNN = f"an ncnn model; {_FROM_SOURCE}"

_BY_SUFFIX = {
    suffix: description
    for suffixes, description in {
        ".keras .h5 .hdf5": _KERAS,
        ".pb .pbtxt": f"a TensorFlow graph; {_TF2ONNX.format('--graphdef FILE --inputs IN --outputs OUT')}",
        ".pte": _EXECUTORCH,
        ".torchscript .ptl": _TORCHSCRIPT,
        ".param": _NCNN,
        ".ort": "an ONNX Runtime model; give the .onnx file that it was converted from",
        ".pdmodel .pdiparams .pdparams": "a PaddlePaddle model; convert it with paddle2onnx",
        ".mlmodel .mlpackage .mlmodelc": f"a Core ML model; {_FROM_SOURCE}",
        ".caffemodel .prototxt": f"a Caffe model; {_FROM_SOURCE}",
        ".engine .trt .plan": f"a TensorRT engine; {_FROM_SOURCE}",
        ".mnn": f"an MNN model; {_FROM_SOURCE}",
        ".rknn": f"an RKNN model; {_FROM_SOURCE}",
        ".hef": f"a Hailo program; {_FROM_SOURCE}",
        ".weights": f"a Darknet model; {_FROM_SOURCE}",
    }.items()
    for suffix in suffixes.split()
}
_OURS = {
    suffix: f"{kind} under another name; rename it to end in {suffix}"
    for suffix, kind in {
        ".epk": "an edgepack model",
        ".pt2": "a torch.export archive",
        ".tflite": "a LiteRT model",
    }.items()
}
_OURS[".lite"] = _OURS[".tflite"]
_BY_CONTENT = {
    (4, b"TFL3"): _OURS[".tflite"],
    (4, b"ET12"): _EXECUTORCH,
    (0, b"\x89HDF"): _KERAS,
    (0, b"7767517"): _NCNN,
    (0, b"\x89EPK"): _OURS[".epk"],
    (0, b"version https://git-lfs"): "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
}
_BY_ENTRY = {
    "constants.pkl": _TORCHSCRIPT,
    "model.weights.h5": _KERAS,
    "archive_format": _OURS[".pt2"],
}
_PICKLE_BYTES = 1 << 20


def describe(path: Path) -> str | None:
    """Return "what it is; the remedy" for a file or folder of a known foreign kind, and else None."""
    with suppress(OSError, ValueError, NotImplementedError, RuntimeError, zipfile.BadZipFile):
        if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
            return _SAVED_MODEL
        if path.is_file() and (found := _by_content(path)):
            return None if found == _OURS.get(path.suffix.lower()) else found
        if path.suffix == ".bin" and path.with_suffix(".param").is_file():
            return _NCNN
        if path.suffix in (".bin", ".xml") and all(path.with_suffix(s).is_file() for s in (".bin", ".xml")):
            return f"an OpenVINO model; {_FROM_SOURCE}"
    return _BY_SUFFIX.get(path.suffix.lower())


def _by_content(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(_PICKLE_BYTES)
    for (offset, magic), description in _BY_CONTENT.items():
        if head.startswith(magic, offset):
            return description
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            entries = {name.rpartition("/")[2]: name for name in archive.namelist()}
            if known := [entry for entry in _BY_ENTRY if entry in entries]:
                return _BY_ENTRY[known[0]]
            if "data.pkl" in entries:
                with archive.open(entries["data.pkl"]) as file:
                    head = file.read(_PICKLE_BYTES)
    # Every pickled module has this attribute, and no state_dict has such a key.
    if not (head.startswith(b"\x80") and b"_forward_pre_hooks" in head):
        return None
    return _ULTRALYTICS if b"ultralytics.nn." in head else _MODULE
