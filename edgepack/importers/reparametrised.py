"""Bake in the weights that PyTorch computes on every run: pruning masks, weight norms and `parametrize`."""

import copy
import re

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm, remove_spectral_norm
from torch.nn.utils.weight_norm import WeightNorm, remove_weight_norm

_HOOKS = (prune.BasePruningMethod, WeightNorm, SpectralNorm)


def copy_module(module: nn.Module) -> nn.Module:
    """Copy a module. `deepcopy` alone refuses the computed weight that a hook leaves on its layer."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, computed)


def baked(module: nn.Module) -> nn.Module:
    """Return the module if its weights are plain, and else a copy with the computed weights as parameters."""
    if not any(parametrize.is_parametrized(part) or _hooks(part) for part in module.modules()):
        return module
    module = copy_module(module)
    with torch.no_grad():
        # Last first, and children first: what was applied later may compute an earlier one's operand.
        for part in reversed(list(module.modules())):
            for hook in reversed(_hooks(part)):
                _remove_hook(part, hook)
            if parametrize.is_parametrized(part):
                _remove_parametrisations(part)
    return module


def _hooks(part: nn.Module) -> list[object]:
    return [hook for hook in part._forward_pre_hooks.values() if isinstance(hook, _HOOKS)]


def _remove_hook(part: nn.Module, hook: object) -> None:
    if isinstance(hook, prune.BasePruningMethod):
        # The mask is written into this parameter, which another layer may share.
        original = f"{hook._tensor_name}_orig"
        setattr(part, original, copy.deepcopy(getattr(part, original)))
        prune.remove(part, hook._tensor_name)
    elif isinstance(hook, WeightNorm):
        remove_weight_norm(part, hook.name)
    elif isinstance(hook, SpectralNorm):
        remove_spectral_norm(part, hook.name)


def _remove_parametrisations(part: nn.Module) -> None:
    """Remove them by hand, since PyTorch's removal edits the class that a copy shares with its original."""
    chains = dict(part.get_submodule("parametrizations").eval().named_children())
    part.__class__ = parametrize.type_before_parametrizations(part)
    del part.parametrizations
    for name, chain in chains.items():
        if list(chain.parameters(recurse=False)):
            part.register_parameter(name, nn.Parameter(chain().clone()))
        else:
            part.register_buffer(name, chain().clone())


def baked_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint with its masked and weight-normalised tensors computed, under their plain names."""
    state = dict(state)
    for key in [key for key in state if key.endswith("_mask")]:
        name = key.removesuffix("_mask")
        if f"{name}_orig" in state and state[f"{name}_orig"].shape == state[key].shape:
            state[name] = state.pop(f"{name}_orig") * state.pop(key)
    for key in list(state):
        if found := re.fullmatch(r"(.*)parametrizations\.(\w+)\.original0|(.*)_g", key):
            name, partner = (found[3], f"{key[:-1]}v") if found[3] else (found[1] + found[2], f"{key[:-1]}1")
            if key in state and partner in state and _is_norm_of(state[key], state[partner]):
                length, direction = state.pop(key).float(), state.pop(partner).float()
                state[name] = direction * length / direction.square().sum_to_size(length.shape).sqrt()
    return state


def _is_norm_of(length: Tensor, direction: Tensor) -> bool:
    sizes = zip(length.shape, direction.shape, strict=False)
    return length.ndim in (0, direction.ndim) and all(size in (1, whole) for size, whole in sizes)
