"""Which modules may be recorded: ours, unchanged, since they compute through `ops` and nothing else."""

from typing import TypeVar

from torch import nn

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

_FORWARDS: dict[type[nn.Module], object] = {nn.Identity: nn.Identity.forward, nn.Sequential: nn.Sequential.forward}


def recordable(module_class: ModuleClass) -> ModuleClass:
    """Declares that the class's `forward` computes only through `ops.current()`, apart from taking views."""
    _FORWARDS[module_class] = module_class.forward
    return module_class


def is_foreign(module: nn.Module) -> bool:
    """Whether the module itself is a user's class or subclass, or has had a method replaced."""
    return _FORWARDS.get(type(module)) is not type(module).forward or has_patched_method(module)


def has_patched_method(owner: object) -> bool:
    """Whether a function has been assigned to the object in place of one of its class's methods."""
    return any(callable(value) and hasattr(type(owner), name) for name, value in vars(owner).items())


def hook_tables(module: nn.Module) -> tuple[dict[int, object], dict[int, object]]:
    """The module's own tables of forward hooks, for which PyTorch has no public name."""
    return module._forward_hooks, module._forward_pre_hooks  # type: ignore[return-value]  # noqa: SLF001


def global_hook_tables() -> tuple[dict[int, object], dict[int, object]]:
    """The tables of the forward hooks that apply to every module."""
    shared = nn.modules.module
    return shared._global_forward_hooks, shared._global_forward_pre_hooks  # type: ignore[return-value]  # noqa: SLF001


def needs_python(module: nn.Module) -> bool:
    """Whether the module or any part of it is foreign, or has a hook."""
    return any(is_foreign(part) or any(hook_tables(part)) for part in module.modules())
