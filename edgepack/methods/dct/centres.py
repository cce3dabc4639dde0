"""Find cluster centres that the kernels of all layers share."""

import warnings
from collections.abc import Mapping
from math import prod

import numpy as np
import torch
from scipy.cluster.vq import kmeans2, vq
from torch import Tensor

from edgepack.graph.packed import Centres, kernel_of, resized
from edgepack.methods.dct.weights import Weight
from edgepack.util.errors import EdgepackError

_MAX_KERNELS = 50_000  # k-means sees a random choice of this many.
_WEAK = 0.05  # Of a layer's root mean square.


def cluster(coefficients: Mapping[Weight, Tensor], count: int, seed: int) -> dict[Weight, Centres]:
    """Run k-means over all kernels, at one size and with each layer scaled to a root mean square of 1.

    1x1 kernels get none: an index would cost as much as the coefficient.
    """
    planar = {weight: c for weight, c in coefficients.items() if prod(kernel_of(weight.shape)) > 1}
    if not count or not planar:
        return {}
    size = max(c.shape[2] for c in planar.values()), max(c.shape[3] for c in planar.values())
    scales = {weight: float(c.square().mean().sqrt().clamp(min=1e-20)) for weight, c in planar.items()}
    total = sum(prod(c.shape[:2]) for c in planar.values())
    if count > total:
        raise EdgepackError(f"--centres {count} is more than the model's {total} kernels; give fewer")

    generator, points = np.random.default_rng(seed), []
    for weight, c in planar.items():
        chosen = generator.random(prod(c.shape[:2])) < _MAX_KERNELS / total
        kernels = c.flatten(0, 1)[torch.from_numpy(chosen)]
        points.append(resized(kernels / scales[weight], size).flatten(1))
    with warnings.catch_warnings(action="ignore"):  # An empty cluster is merely an unused centre.
        means, _ = kmeans2(torch.cat(points).numpy(), count, iter=20, minit="points", seed=generator)
    # Weak coefficients go before the residuals are taken, so that those make up for them.
    table = torch.from_numpy(np.where(np.abs(means) < _WEAK, 0, means)).float().view(count, *size)

    found = {}
    for weight, c in planar.items():
        centres = resized(table, kernel_of(weight.shape)).flatten(1) * scales[weight]
        nearest, _ = vq(c.flatten(0, 1).flatten(1).numpy(), centres.numpy())
        found[weight] = Centres(table, torch.from_numpy(nearest).long().view(c.shape[:2]), scales[weight])
    return found
