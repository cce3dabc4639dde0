"""Compress PyTorch CNNs, compile them for ARM boards, and see what was really gained."""

from importlib import import_module
from typing import Any

from edgepack.util.errors import EdgepackError

# Imported on first use: torch and TVM take seconds to load, and `edgepack --help` needs neither.
_HOMES = {
    "load": "edgepack.models.sources",
    "save": "edgepack.models.sources",
    "optimize": "edgepack.optimizing",
    "compress": "edgepack.compression",
    "train": "edgepack.training.api",
    "evaluate": "edgepack.deployment.evaluate",
    "build": "edgepack.deployment.build",
    "calibrate": "edgepack.measure.calibration",
    "tune": "edgepack.measure.tuner",
    "deploy": "edgepack.deployment.deploy",
    "sweep": "edgepack.sweeping",
    "write_report": "edgepack.report.write",
    "compare_runs": "edgepack.report.regression",
    "list_boards": "edgepack.hardware.catalogue",
    "doctor": "edgepack.deployment.doctor",
    "rollback": "edgepack.deployment.rollback",
}
_TAKE_A_MODEL = ("load", "optimize", "compress", "train", "evaluate", "build", "tune", "deploy", "sweep")

__all__ = ["EdgepackError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("edgepack.nn")
    if name in _HOMES:
        function = getattr(import_module(_HOMES[name]), name)
        if name in _TAKE_A_MODEL:
            from edgepack.formats.keywords import with_model_keywords

            return with_model_keywords(function)
        return function
    raise AttributeError(f"module 'edgepack' has no attribute {name!r}")
