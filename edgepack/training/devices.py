"""Choose the device and the precision for training, and talk to the other processes of a `torchrun` job."""

import atexit
import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from edgepack.data.joined import inputs_of
from edgepack.training.recipe import Precision
from edgepack.util.errors import EdgepackError

T = TypeVar("T")


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device, or else this process's GPU, or else the CPU."""
    if name is None:
        if torch.cuda.is_available():
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise EdgepackError(f"cannot use the device {name!r}: {reason}; try cpu, cuda or cuda:1") from error


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    """Return whether to train in bfloat16. `auto` needs hardware for it, since emulating it is slow."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def prefer_channels_last(module: nn.Module, example: Tensor) -> None:
    """Make the module channels-last for speed, unless it then fails, as a `view` of an output does."""
    try:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with torch.no_grad():
            module.eval()(*inputs_of(example))
    except RuntimeError:
        make_contiguous(module)


def make_contiguous(module: nn.Module) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def process_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _joined() -> bool:
    """Return whether there are other processes, and connect to them on first use."""
    if process_count() > 1 and not dist.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(pick_device())
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        except (ValueError, RuntimeError) as error:
            raise EdgepackError(
                f"WORLD_SIZE asks for {process_count()} processes, but they cannot be joined: {error}; "
                "start the job with torchrun, or unset WORLD_SIZE"
            ) from error
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return process_count() > 1


def from_first_process(value: T) -> T:
    """Return the first process's value in every process, so that machines need share no file system."""
    box: list[Any] = [value]
    if _joined():
        dist.broadcast_object_list(box)
    return box[0]


def average_over_processes(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor in place by its mean over all processes, in one message.

    This stands in for DistributedDataParallel, which sees only the parameters that the module's forward
    pass uses, and so would miss those of a method's own loss term.
    """
    tensors = list(tensors)
    if tensors and _joined():
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape) / process_count())
