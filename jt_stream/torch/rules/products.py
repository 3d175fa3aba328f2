"""Rules for matrix products: per pixel, against a summary, or summed over all pixels."""

from __future__ import annotations

import math
from typing import Any

import torch
from jittor import nn

from ...stream.trace.recording import refuse
from ..registry import Call, as_tensor, rule, var


@rule("linear")
def _linear(result: Call, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> Any:
    if min(x.ndim, weight.ndim) < 2:
        y = x @ weight.t()
    else:
        y = as_tensor(nn.matmul_transpose(var(x), var(weight)), result.dtype, x, weight)
    return y if bias is None else y + bias


@rule("matmul mm bmm mv dot")
def _matmul(result: Call, a: torch.Tensor, b: torch.Tensor) -> Any:
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    return nn.matmul(var(a), var(b)).reshape(result.shape)


@rule("addmm baddbmm")
def _add_product(_: Call, x: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return torch.add(product, x, alpha=beta) if beta else product


@rule("cumsum")
def _cumulative_sum(result: Call, x: torch.Tensor, dim: int, **_: Any) -> Any:
    if dim % x.ndim in var(x).layout.dims:
        refuse("sums along the rows or columns, so each pixel needs all those before it.")
    ones = (
        torch.ones(x.shape[dim], x.shape[dim], device=x.device)
        .triu()
        .to(x.dtype if x.is_floating_point() else torch.float32)
    )
    return (x.transpose(dim, -1).to(ones.dtype) @ ones).transpose(dim, -1).to(result.dtype)


@rule("scaled_dot_product_attention")
def _attention(
    _: Call,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if is_causal or enable_gqa:
        refuse("attends causally or in groups of queries. Pass a mask, and repeat the keys.")
    scores = (
        query @ key.transpose(-2, -1) * (1 / math.sqrt(key.shape[-1]) if scale is None else scale)
    )
    if mask is None:
        return torch.dropout(scores.softmax(-1), dropout, True) @ value
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    is_alone = (scores == -math.inf).all(-1, keepdim=True)  # such a query attends to nothing
    weights = scores.masked_fill(is_alone, 0).softmax(-1).masked_fill(is_alone, 0)
    return torch.dropout(weights, dropout, True) @ value
