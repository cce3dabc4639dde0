"""The workloads as edgepack's models, in each precision."""

import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import edgepack
from benchmarks.sysroot import made_once
from benchmarks.workloads import Workload
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.util.digests import array_digest, digest, sources_digest

_SAMPLES = 8  # that set the ranges of int8. The weights are random, so nothing depends on how well
_COMPRESSING = "graph", "importers", "methods", "models", "nn"


def model_of(workload: Workload, precision: str = "fp32") -> Model:
    """What `edgepack compress --method PRECISION` makes of it is kept in the cache."""
    module, example = workload.create(), torch.from_numpy(workload.example_input())
    if precision == "fp32":
        return open_model(module, example_input=example)

    # Every layer, as the peers' converters take: by default, random weights would keep some in float32.
    options: dict[str, Any] = {"layer_error": math.inf} if precision == "int8" else {}

    def fill(folder: Path) -> None:
        with tempfile.NamedTemporaryFile(suffix=".npz") as data:
            noise = np.random.default_rng(2).standard_normal((_SAMPLES, *workload.shape[1:]), np.float32)
            np.savez(data.name, x=noise)
            edgepack.save(
                edgepack.compress(module, precision, example_input=example, data=data.name, **options),
                folder / "model.epk",
                example_input=example,
            )

    weights = [array_digest(x.numpy()) for x in module.state_dict().values()]
    code = [sources_digest(Path(edgepack.__file__).with_name(name), "*.py") for name in _COMPRESSING]
    key = digest(str(module), weights, workload.shape, str(options), code)
    return open_model(made_once(f"{precision}-{key}", fill) / "model.epk")
