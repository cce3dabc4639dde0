"""Keys for results that are kept to be used again."""

import hashlib

from edgepack.models.model import Model


def model_digest(model: Model, *, weights: bool = True) -> str:
    graph = model.graph
    hashed = hashlib.sha256(repr([graph.nodes, model.input_shapes, model.preprocessing]).encode())
    for tensor in graph.tensors.values() if weights else ():
        hashed.update(tensor.detach().contiguous().numpy().tobytes())
    return hashed.hexdigest()[:16]
