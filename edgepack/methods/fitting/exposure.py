"""Make calibration pictures cover what a camera can give, even if all were taken at dusk or in fog."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from edgepack.data.samples import Batch, Reader, Samples
from edgepack.formats.preprocessing import LETTERBOX_GREY, Preprocessing
from edgepack.graph.graph import channels_first
from edgepack.util.progress import note

_FULL_RANGE = 0.8
"""Among everyday pictures, far more than a fifth span this share of the range from black to white."""
_PROBED, _ENDS = 32, (0.01, 0.99)


class _Reexposed(Reader):
    """Of every four pictures, one is brightened until it has white, and one stretched from black to white."""

    def __init__(self, reader: Reader, steps: Preprocessing, is_planar: bool) -> None:
        self.reader, self.is_planar, self.settings = reader, is_planar, f"{reader.settings} reexposed"
        self.mean, self.std = (torch.tensor(part).view(-1, 1, 1) for part in (steps.mean, steps.std))

    def digest(self, indices: np.ndarray) -> bytes:
        return self.reader.digest(indices)

    def pixels(self, picture: Tensor) -> Tensor:
        """Return a picture's pixels from 0 to 1, with the channels first."""
        return (picture if self.is_planar else picture.movedim(-1, 0)) * self.std + self.mean

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for indices, (inputs, _) in zip(batches, self.reader.read(batches), strict=True):
            pairs = zip(inputs, indices, strict=True)
            yield (
                torch.stack([self._exposed(x, index % 4 == 3) if index % 2 else x for x, index in pairs]),
                None,
            )

    def _exposed(self, picture: Tensor, stretches: bool) -> Tensor:
        pixels = self.pixels(picture)
        shown, (low, high) = _shown(pixels), _ends(pixels)
        low = low if stretches else 0
        exposed = ((pixels - low) / max(high - low, 0.05)).clamp(0, 1)
        exposed = (torch.where(shown, exposed, pixels) - self.mean) / self.std
        return exposed if self.is_planar else exposed.movedim(0, -1)


def _shown(pixels: Tensor) -> Tensor:
    """Mark the pixels that are not a letterbox's margin."""
    is_grey = ((pixels - LETTERBOX_GREY / 255).abs() < 1e-3).all(0)
    return ~(is_grey.all(0, keepdim=True) | is_grey.all(1, keepdim=True))


def _ends(pixels: Tensor) -> np.ndarray:
    """Find the darkest and the brightest value of a picture, but for a few pixels."""
    values = pixels[:, _shown(pixels)].flatten()
    return (
        np.quantile(values[:: len(values) // 50_000 | 1].numpy(), _ENDS)
        if len(values)
        else np.array([0.0, 1.0])
    )


def fully_exposed(samples: Samples, steps: Preprocessing | None) -> Samples:
    """Brighten some of the samples, if they are pictures of which hardly any spans the range of a pixel."""
    first = samples.example()[0]
    if not (steps and steps.mean and steps.std and first.ndim == 4):
        return samples
    shape = channels_first(tuple(first.shape))
    if shape[1] not in (1, 3) or not {len(steps.mean), len(steps.std)} <= {1, shape[1]}:
        return samples
    reader = _Reexposed(samples.reader, steps, shape == first.shape)
    ends = np.array([_ends(reader.pixels(x[0])) for x, _ in samples.first(_PROBED).batches(1)])
    are_pixels = ends.min() > -0.01 and ends.max() < 1.01
    if not are_pixels or np.quantile(ends[:, 1] - ends[:, 0], 0.8) >= _FULL_RANGE:
        return samples
    note(
        "These pictures are dark or flat, so half of those that calibrate are brightened, as daylight would."
    )
    return Samples(reader, samples.indices)
