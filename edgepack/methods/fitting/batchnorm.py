"""Batch-norm recalibration after compression, which needs neither labels nor gradients.

Re-estimating the statistics outright would also replace what training learned (from augmented images, and
many more of them) by what a few hundred plain images say, which costs more than a good factorisation does.
So the statistics are only moved by as much as compression moved the activations, measured on the same
images in both networks. A network that was not changed keeps its statistics exactly.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from edgepack.data.joined import inputs_of

_MIN_VALUES = 32  # With fewer a channel, the correction would be mostly noise.


@torch.no_grad()
def recalibrate(compressed: nn.Module, original: nn.Module, images: Tensor) -> None:
    """Make each batch norm's output keep the original's mean and variance. Both modules are in eval mode."""
    before: dict[str, tuple[Tensor, Tensor]] = {}

    def record(name: str, norm: Any, variance: Tensor, mean: Tensor) -> None:
        before.setdefault(name, (variance, mean))

    def correct(name: str, norm: Any, variance: Tensor, mean: Tensor) -> None:
        if name in before:
            old_variance, old_mean = before.pop(name)
            ratio = (variance + norm.eps) / (old_variance + norm.eps)
            norm.running_mean.copy_(mean + (norm.running_mean - old_mean) * ratio.sqrt())
            norm.running_var.add_(norm.eps).mul_(ratio).sub_(norm.eps).clamp_(min=0)

    _visit_norms(original, images, record)
    _visit_norms(compressed, images, correct)


def _visit_norms(
    module: nn.Module, images: Tensor, visit: Callable[[str, Any, Tensor, Tensor], None]
) -> None:
    """Run the module, showing `visit` the variance and mean of each batch norm's input before it runs."""

    def hook(name: str, norm: nn.Module, args: tuple[Tensor, ...]) -> None:
        values = args[0]
        if values.numel() >= _MIN_VALUES * values.shape[1]:
            # batch_norm's own kernel is many times faster than `var_mean` over these axes.
            mean, variance = torch.batch_norm_update_stats(values, None, None, 0.0)
            visit(name, norm, variance, mean)

    with ExitStack() as hooks:
        for name, norm in module.named_modules():
            if isinstance(norm, _BatchNorm) and norm.track_running_stats:
                hooks.enter_context(norm.register_forward_pre_hook(partial(hook, name)))
        if any(isinstance(norm, _BatchNorm) for norm in module.modules()):
            module(*inputs_of(images))
