"""Records operations on summaries. PyTorch itself runs them, once their operands are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..intercept.nests import leaves, substitute
from ..stream.trace.proxy import Proxy
from ..stream.trace.record import Invocation, constant, parts_of, summary
from .bridge import in_pytorch
from .exchange import Spec
from .registry import VALUES, var


def deferred(
    function: Callable[..., Any], name: str, args: Any, kwargs: Any, results: Sequence[Spec]
) -> list[Proxy]:
    """Record `function(*args, **kwargs)` on summaries and constants, which gives such tensors."""
    operands = [own for own in leaves((args, kwargs)) if isinstance(own, torch.Tensor)]
    specs, device = list(map(Spec.of, operands)), VALUES.get().host.device
    template = substitute((args, kwargs), lambda own: ... if isinstance(own, torch.Tensor) else own)

    def on_tensors(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        args, kwargs = substitute(template, lambda own: next(given) if own is ... else own)
        return [own for own in leaves(function(*args, **kwargs)) if isinstance(own, torch.Tensor)]

    def run(_: Any, variables: Sequence[Any]) -> Any:
        found = in_pytorch(on_tensors, variables, specs, device)
        return found[0] if len(results) == 1 else found

    text = f"{name}({', '.join(f'<constant {i}>' for i in range(len(operands)))})"
    call = Invocation(run, text, tuple(constant(var(own)) for own in operands))
    forms = [(spec.var_shape, spec.var_dtype) for spec in results]
    return [summary(call, *forms[0])] if len(forms) == 1 else list(parts_of(summary(call), forms))
