"""Run a network with weights seeded by their names. As a script, store what timm's own networks give.

python -m tests.models.timm_outputs
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import nn

FILE = Path(__file__).parent / "data" / "timm_outputs.json"
CLASSES = 4


def uniform(name, shape):
    """Return values from -1 to 1 that depend only on the name. NumPy never changes this generator."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape))


@torch.no_grad()
def described(module):
    """Return the count of parameters, and the logits of three seeded pictures in float64.

    Batch norms use the batch's statistics, so that the signal lasts to the end. Their gains of 1 to 4 take
    values past the knees of ReLU6 and hard swish.
    """
    module.to_empty(device="cpu").double().eval()
    for layer, part in module.named_modules():
        for role, tensor in part.named_parameters(recurse=False):
            values = uniform(f"{layer}.{role}", tensor.shape)
            if tensor.ndim > 1:
                values /= tensor[0].numel() ** 0.5
            tensor.copy_(2.5 + 1.5 * values if (role, tensor.ndim) == ("weight", 1) else values)
        if isinstance(part, nn.BatchNorm2d):
            part.train()
    logits = module(uniform("pictures", (3, 3, 64, 48)))
    return {"parameters": sum(each.numel() for each in module.parameters()), "logits": logits.tolist()}


if __name__ == "__main__":
    from edgepack.models.timm_models import DEFINED
    from edgepack.models.torchvision_import import torchvision_may_import

    with torchvision_may_import():
        import timm

    found = {name: described(timm.create_model(name, num_classes=CLASSES)) for name in DEFINED}
    rows = [
        f"{json.dumps(key)}: {json.dumps(value)}"
        for key, value in {"timm": timm.__version__, **found}.items()
    ]
    FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
