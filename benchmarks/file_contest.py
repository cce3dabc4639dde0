"""The contest of a network that comes as an ONNX file, perhaps with a LiteRT file of it."""

import math
from functools import cached_property
from pathlib import Path

import numpy as np

import edgepack
from benchmarks import layers, peers
from benchmarks.contest import Choice, Contest
from benchmarks.convert import Converted, convert_file, relative_error
from benchmarks.default_int8 import Sources, default_int8, float_model
from benchmarks.networks import NetworkFiles
from benchmarks.tables import Entrant
from edgepack.hardware.profile import Profile
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.util.errors import EdgepackError

GIVEN = "the given file"
"""The form of an entrant that runs somebody's own LiteRT file."""


class FileContest(Contest):
    def __init__(self, files: NetworkFiles, sources: Sources, choice: Choice, folder: Path) -> None:
        super().__init__(files.name, choice, folder)
        self.files, self.sources = files, sources

    @cached_property
    def _samples(self) -> np.ndarray:
        return self.files.samples()

    @property
    def inputs(self) -> list[np.ndarray]:
        return [self._samples[-1]]

    @cached_property
    def converted(self) -> Converted:
        samples = self._samples
        return convert_file(self.files.onnx, samples)

    def make_model(self, precision: str) -> Model:
        if precision == "int8":
            return open_model(default_int8(self.files, self.sources))
        model = float_model(self.files)
        return model if precision == "fp32" else open_model(edgepack.compress(model, precision))

    @cached_property
    def _given(self) -> peers.Task:
        """LiteRT on the given file, with the ONNX file's input."""
        path = self.files.tflite
        try:
            interpreter = peers.import_peer("ai_edge_litert.interpreter").Interpreter(str(path))
            (source,) = interpreter.get_input_details()
        except ValueError as error:
            raise EdgepackError(f"{path} is no LiteRT file of one input: {error}; check the file") from error
        has_bytes = any(each["dtype"] in (np.int8, np.uint8) for each in interpreter.get_tensor_details())
        shape = tuple(source["shape"].tolist())
        sizes = [math.prod(each["shape"]) for each in interpreter.get_output_details()]
        shapes = self.inputs[0].shape, layers.channels_last(self.inputs[0]).shape
        if shape not in shapes or sum(sizes) != self.converted.expected(False).size:
            raise EdgepackError(
                f"{path} and {self.files.onnx} differ in their inputs or outputs, so they are not one "
                "network; give one of them another name"
            )
        file = self.converted.input(shape != shapes[0])
        return peers.Task("litert", str(path), None, str(file), shape, 1, "int8" if has_bytes else "fp32")

    def peer_entrants(self, profile: Profile) -> list[Entrant]:
        given = [Entrant("litert", self._given.precision, GIVEN)] if self.files.tflite else []
        return super().peer_entrants(profile) + [x for x in given if x.precision in self.choice.precisions]

    def task(self, entrant: Entrant, profile: Profile) -> peers.Task:
        return self._given if entrant.form == GIVEN else super().task(entrant, profile)

    def error(self, task: peers.Task, outputs: np.ndarray) -> float:
        """A given file may scale its outputs in its own way, so it is set against its run on this machine."""
        if task.model != str(self.files.tflite):
            return super().error(task, outputs)
        return relative_error(outputs, peers.time_on_host(task, 0, 1).outputs)
