"""`Foreign`: the base of Jittor modules that run a module of another framework."""

from __future__ import annotations

from typing import Any

import jittor as jt


class Foreign(jt.Module):
    """A module whose layers Jittor's own walks cannot see."""

    #: While this is set, the module drops nothing at random, or the same in every call.
    is_deterministic = False

    def foreign_layers(self) -> list[tuple[str, Any]]:
        """Return the other framework's module and its layers, each with its path."""
        raise NotImplementedError

    def state_names(self) -> dict[str, str]:
        """Return the name of the Var behind each key that the other framework saves.

        Shared weights have several keys and one name, and some buffers have no key.
        """
        raise NotImplementedError


def is_pytorch_module(value: Any) -> bool:
    """Return whether a value is a `torch.nn.Module`, without importing PyTorch."""
    return any(
        (kind.__module__, kind.__name__) == ("torch.nn.modules.module", "Module")
        for kind in type(value).__mro__
    )
