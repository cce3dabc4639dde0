"""Run a backward pass in bounded memory, for any module, with the very gradients of an ordinary one.

Of the tensors that autograd saves, only the latest are held. When the backward pass comes to one that was
dropped, the forward pass runs again from its start up to that tensor. `torch.utils.checkpoint` would repeat
less, but has to be told where a model can be cut.
"""

import random
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from edgepack.util.errors import EdgepackError
from edgepack.util.memory import release_freed

_WORKING_COPIES = 2
"""Besides what it saved, a layer holds its output, or the gradients at its output and its input."""
_LOSS_COPIES = 4
"""The outputs are held this many times: a teacher's, and what a loss makes of them."""
_SMALL_SHARE = 1e-4
"""Tensors under this share of the budget, such as a batch norm's statistics, are never dropped."""


class Footprint(NamedTuple):
    """A footprint is the bytes that one example takes in a backward pass."""

    whole: float
    least: float
    """It takes this many with as much recomputed as can be."""


def footprint(module: nn.Module, forward: Callable[[], Any], examples: int) -> Footprint:
    """Measure a footprint by calling `forward`, which runs `examples` examples. The module is unchanged."""
    own, sizes = set(map(_address, module.parameters())), weakref.WeakKeyDictionary[Any, int]()
    found: list[int] = []

    def measure(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in sizes and _address(tensor) not in own:
            sizes[storage] = storage.nbytes()
            found.append(storage.nbytes())

    with _State(module).restored_after(), torch.enable_grad(), saved_tensors_hooks(measure, _never):
        outputs = [each for each in tree_leaves(forward()) if isinstance(each, Tensor)]
    fixed, largest = _LOSS_COPIES * sum(each.nbytes for each in outputs), max(found, default=1)
    working = fixed + _WORKING_COPIES * largest
    return Footprint((working + sum(found)) / examples, (working + 2 * largest) / examples)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _never(_: None) -> Tensor:
    raise AssertionError("this pass has no backward")


class _State:
    """This is a snapshot of what a forward pass changes: the buffers and the random generators."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.buffers = module, {name: each.clone() for name, each in module.named_buffers()}
        self.generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        gpus = {each.device for each in module.parameters() if each.device.type in ("cuda", "mps")}
        self.gpus = {gpu: torch.get_device_module(gpu).get_rng_state(gpu) for gpu in gpus}

    def restore(self) -> None:
        for name, content in self.buffers.items():
            self.module.get_buffer(name).data.copy_(content)
        random.setstate(self.generators[0])
        np.random.set_state(self.generators[1])
        torch.set_rng_state(self.generators[2])
        for gpu, state in self.gpus.items():
            torch.get_device_module(gpu).set_rng_state(state, gpu)

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()


@dataclass(eq=False)
class _Saved:
    """Autograd holds this in place of a tensor, until the node that needs the tensor has run."""

    number: int
    shape: torch.Size
    tensor: Tensor | None = None
    version: int = 0


class _Reached(BaseException):
    """This ends a repeated pass, whatever the module's own code catches."""


class Recomputed:
    """Calling this runs one forward pass, whose backward pass holds about `budget` bytes of activations."""

    def __init__(self, module: nn.Module, forward: Callable[[], Any], budget: float) -> None:
        self._module, self._forward, self._budget = module, forward, budget
        self._weights, self._start = set(map(_address, module.parameters())), _State(module)
        self._saved = weakref.WeakValueDictionary[int, _Saved]()
        self._window = deque[tuple[int, int, int]]()
        """It lists the number, address and bytes of each large tensor that is held, the oldest first."""

    def __call__(self) -> Any:
        numbers = count()

        def pack(tensor: Tensor) -> _Saved:
            saved = _Saved(next(numbers), tensor.shape)
            self._saved[saved.number] = saved
            self._hold(saved, tensor, saved.number)
            return saved

        release_freed()
        with saved_tensors_hooks(pack, self._unpack):
            return self._forward()

    def _hold(self, saved: _Saved, tensor: Tensor, needed: int) -> None:
        """Hold a tensor, and make room by dropping the oldest ones numbered below `needed`."""
        saved.tensor, saved.version = tensor.detach(), tensor._version
        size, window = tensor.untyped_storage().nbytes(), self._window
        if size < _SMALL_SHARE * self._budget or _address(tensor) in self._weights:
            return
        window.append((saved.number, _address(tensor), size))
        while window[0][0] < needed:
            sizes = {address: size for _, address, size in window}.values()
            if sum(sizes) + _WORKING_COPIES * max(sizes) <= self._budget:
                break
            if oldest := self._saved.get(window.popleft()[0]):
                oldest.tensor = None

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.tensor is None:
            self._repeat(saved.number)
        if saved.tensor is None or saved.tensor._version != saved.version:
            raise _unrepeatable()
        return saved.tensor

    def _repeat(self, needed: int) -> None:
        following = self._saved.get(needed + 1)  # A product asks for its two factors in turn.
        numbers, last = count(), needed + bool(following and following.tensor is None)

        def pack(tensor: Tensor) -> None:
            number = next(numbers)
            if (saved := self._saved.get(number)) and saved.tensor is None:
                if saved.shape != tensor.shape:
                    raise _unrepeatable()
                self._hold(saved, tensor, min(number, needed))
            if number == last:
                raise _Reached

        self._window.clear()
        release_freed()
        with _State(self._module).restored_after(), suppress(_Reached):
            self._start.restore()
            with torch.enable_grad(), saved_tensors_hooks(pack, _never):
                self._forward()


def _unrepeatable() -> EdgepackError:
    return EdgepackError(
        "the model's activations are too large to hold, and cannot be computed again, since its forward() "
        "differs from one call to the next or changes them in place; lower --batch-size"
    )
