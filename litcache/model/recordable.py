"""Which modules may be recorded: ours, unchanged, since they compute through `ops` and nothing else."""

from typing import TypeVar

from torch import nn

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

_FORWARDS: dict[type[nn.Module], object] = {nn.Identity: nn.Identity.forward, nn.Sequential: nn.Sequential.forward}


def recordable(module_class: ModuleClass) -> ModuleClass:
    _FORWARDS[module_class] = module_class.forward
    return module_class


def needs_python(module: nn.Module) -> bool:
    """Whether it or any part of it has a hook, is a subclass or a stranger, or has had a method replaced."""
    return any(
        _FORWARDS.get(type(part)) is not type(part).forward
        or part._forward_hooks
        or part._forward_pre_hooks
        or any(callable(value) and hasattr(type(part), name) for name, value in vars(part).items())
        for part in module.modules()
    )
