"""Keys for results that are kept to be used again."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

import edgepack
from edgepack.models.model import Model


def digest(*parts: object) -> str:
    """Of the parts' `repr`, which has to show all that they hold."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def model_digest(model: Model, *, weights: bool = True) -> str:
    graph = model.graph
    hashed = hashlib.sha256(repr([graph.nodes, model.input_shapes, model.preprocessing]).encode())
    for tensor in graph.tensors.values() if weights else ():
        hashed.update(tensor.detach().contiguous().numpy().tobytes())
    return hashed.hexdigest()[:16]


@cache
def code_digest() -> str:
    """Of edgepack's source, as a checkout changes without a new version, and of what computes for it."""
    root = Path(edgepack.__file__).parent
    files = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".c", ".h", ".sh"))
    return digest(
        [path.read_bytes() for path in files], list(map(version, ("torch", "apache-tvm", "ziglang")))
    )
