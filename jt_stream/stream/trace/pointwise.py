"""Brings operands to one layout, and records a call on them as an expression or a replay."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jittor as jt

from ...intercept.interceptor import Rule
from ...intercept.nests import leaves, substitute
from . import views
from .expressions import Builder, record_built, record_expression
from .factors import Factors
from .planes import assembled, front_of, planes, replayed, require_few_planes, shaped
from .proxy import Proxy, is_map
from .record import as_var, take_apart, try_out
from .recording import GLOBAL_REMEDY, recording, refuse
from .spread import LARGEST_SUMMARY, Uniform, aligned, broadcast_together, spread, varies


def require_one_size(maps: Sequence[Proxy]) -> None:
    ndim = recording().spatial_ndim
    sizes = sorted({" x ".join(map(str, x.value.size[-ndim:])) for x in maps})
    if len(sizes) > 1:
        refuse(
            f"combines maps of different sizes, {' and '.join(sizes)}. Resize, pad or crop them to "
            "one size."
        )


def broadcast_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    shapes = [tuple(x.shape) for x in operands]
    if shape := broadcast_together(shapes):
        return shape
    require_one_size([x for x in operands if is_map(x)])
    refuse(
        f"combines shapes {' and '.join(map(str, shapes))}, which do not broadcast. Look for a "
        "stray or missing axis, or a Var that was made for another size of image."
    )


def _refuse_places(first: Factors, second: Factors) -> NoReturn:
    pairs = itertools.product(first.places, second.places)
    if any(a.axis == b.axis and first.shape[b.dim] == 1 == second.shape[a.dim] for a, b in pairs):
        refuse(
            f"pairs each pixel with every other, as attention between all pixels does: {first} "
            f"meets {second}. Attend within windows, or to a pooled summary. Otherwise: "
            f"{GLOBAL_REMEDY}"
        )
    refuse(
        f"combines {first} with {second}, whose rows and columns, h and w, do not line up. Look "
        "for a stray axis of length 1, or a missing permute."
    )


def common_layout(maps: Sequence[Proxy], shape: Sequence[int]) -> Factors:
    """Return the layout of `shape` that has the finest of the maps' places on each spatial axis."""
    places = sorted((place for x in maps for place in x.layout.places), key=lambda p: p.size)
    return Factors.of(shape, {place.axis: place for place in places}.values())


def conformed(x: Any, layout: Factors) -> Any:
    """Return x as a map with the layout's spatial axes, or as a Var that is 1 long on them."""
    if is_map(x) and isinstance(x.note, Uniform):
        x = x.note.small
    if is_map(x):
        x = views.lifted(x, len(layout.shape))
        axes = {place.axis for place in x.layout.places}
        if any(p.axis not in axes and x.layout.shape[p.dim] == 1 for p in layout.places):
            x = assembled(x)  # a single row or column
        elif (result := views.refined(x, layout.places)) is None:
            _refuse_places(x.layout, layout)
        else:
            return result
    if varies(x, layout):
        x = spread(x, layout)
        return x.note.small if isinstance(x.note, Uniform) else x
    return x


def as_map(x: Any, layout: Factors) -> Proxy:
    """Return x as a map with the layout's spatial axes and its own lengths elsewhere."""
    result = conformed(x, layout)
    if not is_map(result):
        result = spread(result, layout)
    return views.expand(result, aligned(x.shape, len(layout.shape)))


def _few_as_summaries(operands: Sequence[Any], ndim: int) -> Sequence[Any]:
    """Assemble a small map into a summary if each pixel of a larger map meets all of it."""
    maps = sorted(filter(is_map, operands), key=lambda x: math.prod(x.value.size))
    few, many = (math.prod(x.value.size) for x in (maps[0], maps[-1]))
    if few < many and 1 < few <= LARGEST_SUMMARY:
        small, large = (views.lifted(x, ndim).layout for x in (maps[0], maps[-1]))
        if small.dims.isdisjoint(large.dims):
            return [assembled(x) if x is maps[0] else x for x in operands]
    return operands


def align(operands: Sequence[Any]) -> tuple[list[Any], Factors]:
    """Conform operands to one layout, with at least one as a map. Return them and the layout."""
    shape = broadcast_shape(operands)
    operands = _few_as_summaries(operands, len(shape))
    maps = [x for x in operands if is_map(x)]
    leading = [x for x in maps if not isinstance(x.note, Uniform)]
    if all(len(x.layout.places) < recording().spatial_ndim for x in leading):
        leading += [x for x in maps if isinstance(x.note, Uniform)][:1]
    leading = [views.lifted(x, len(shape)) for x in leading]
    layout = common_layout(leading, shape)
    for x in leading:  # before anything large is made of them
        for own in x.layout.places:
            if own[:3] not in [place[:3] for place in layout.places]:
                _refuse_places(
                    x.layout, next(y.layout for y in leading if not y.layout.agrees(x.layout))
                )
    found = [conformed(x, layout) for x in operands]
    if not any(map(is_map, found)):
        found[0] = spread(found[0], layout)
    return [views.compact(x) if is_map(x) else x for x in found], layout


def replay_dims(layout: Factors) -> list[int]:
    """Return the dimensions that a replay sees in front of the spatial axes."""
    return [dim for dim, n in enumerate(layout.lead) if n > 1 or dim not in layout.dims]


def record_replay(
    function: Rule, layout: Factors, result: Factors, args: Any, kwargs: Any
) -> Proxy:
    """Record a call for Jittor to replay on tiles of `conformed` operands, in `replay_dims`."""
    call, dims = take_apart(function, args, kwargs), replay_dims(layout)
    leads = [[x.layout.lead[dim] for dim in dims] for x in call.maps]
    wholes = [aligned(value.shape, len(layout.shape)) for value in call.constants]
    inner, axes = call.function, recording().axes
    shapes = [(*(whole[dim] for dim in dims), *[1] * axes) for whole in wholes]

    def run(maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> Any:
        given = (
            v if aligned(v.shape, len(shape)) == shape else v.reshape(shape)
            for v, shape in zip(constants, shapes, strict=True)
        )
        return inner([shaped(*pair, axes) for pair in zip(maps, leads, strict=True)], list(given))

    call = call._replace(function=run)
    probes = [
        jt.empty([*lead, *[2] * axes], x.dtype) for lead, x in zip(leads, call.maps, strict=True)
    ]
    dtype = try_out(call, probes).dtype
    return Proxy(replayed(call, list(map(planes, call.maps)), front_of(result.lead), dtype), result)


def _varying_layout(operands: Sequence[Any], layout: Factors) -> Factors:
    """Return the layout without the dimensions along which all aligned operands only repeat."""
    require_few_planes(layout)
    return layout.with_lead(aligned(broadcast_shape(operands), len(layout.shape)))


def record_aligned(function: Rule, operands: Sequence[Any], layout: Factors, call: Any) -> Proxy:
    """Record `call`, which is (args, kwargs), with the aligned operands in place of its Vars."""
    small, given = _varying_layout(operands, layout), iter(operands)
    args, kwargs = substitute(call, lambda x: next(given) if isinstance(x, jt.Var) else x)
    value = None if kwargs else record_expression(function, args, small.lead)
    result = Proxy(value, small) if value else record_replay(function, small, small, args, kwargs)
    return result if small == layout else views.expand(result, layout.shape)


def record_tree(build: Builder, operands: Sequence[Any], dtype: str) -> Proxy:
    """Record the expression that `build` makes of the operands, among which is a map."""
    operands, layout = align(operands)
    small = _varying_layout(operands, layout)
    result = Proxy(record_built(build, operands, small.lead, dtype), small)
    return result if small == layout else views.expand(result, layout.shape)


def record_pointwise(function: Rule, /, *args: Any, **kwargs: Any) -> Proxy:
    """Record `function(*args, **kwargs)`, which combines matching elements of its operands."""
    call = substitute((args, kwargs), as_var)
    return record_aligned(
        function, *align([x for x in leaves(call) if isinstance(x, jt.Var)]), call
    )
