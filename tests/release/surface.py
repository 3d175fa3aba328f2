"""Describes the public surface, which it reaches through public names alone."""

import argparse
import ast
import inspect
import runpy
from pathlib import Path
from unittest import mock

import jt_stream as js

# isort: split
from jittor import nn

PROTOCOLS = {"__call__", "__getitem__", "__iter__", "__len__", "__enter__", "__exit__"}
VALUE = "value"


def roots(folder):
    """The packages, and the objects that public calls return. `folder` is the unpacked archive."""
    slide, predictor = folder / "0.png", js.train.Predictor(folder / "run")
    labels, layer = js.train.read_labels(folder / "labels.csv"), nn.Conv(3, 4, 3)
    return {
        "js": js,
        **{f"js.{name}": getattr(js, name) for name in ("models", "nn", "ops", "train")},
        "<image>": js.open_image(slide),
        "<plan>": js.Stream(layer, 16).plan((3, 40, 50)),
        "<StreamingCNN>": js.StreamingCNN(layer, (1, 3, 16, 16)),
        "<labels>": labels,
        "<slide>": labels.slides[0],
        "<predictor>": predictor,
        "<prediction>": predictor.predict(slide),
        "<explanation>": predictor.explain(slide),
    }


def members(owner):
    """Public names, leaving out those inherited from Jittor or Python."""
    if inspect.ismodule(owner):
        return sorted(owner.__all__)
    kind = owner if inspect.isclass(owner) else type(owner)
    names = set(getattr(owner, "__dict__", ()))
    for base in kind.__mro__:
        names.update(vars(base) if base.__module__.startswith("jt_stream") else ())
    return sorted(name for name in names if name in PROTOCOLS or not name.startswith("_"))


class _Text(str):
    __repr__ = str.__str__


def describe(value):
    """A signature without annotations or `self`, or VALUE for what is only read."""
    if not callable(value) or hasattr(type(value), "execute"):
        return VALUE
    parameters = []
    for p in inspect.signature(
        value.__init__ if inspect.isclass(value) else value
    ).parameters.values():
        named = p.default is not p.empty and callable(p.default)
        default = _Text(p.default.__name__) if named else p.default
        parameters += [p.replace(annotation=p.empty, default=default)] * (p.name != "self")
    return str(inspect.Signature(parameters))


def names(objects):
    found = {}
    for root, owner in objects.items():
        for name in members(owner):
            found[f"{root}:{name}"] = describe(value := getattr(owner, name))
            for member in members(value) if inspect.isclass(value) else ():
                found[f"{root}:{name}.{member}"] = describe(getattr(value, member))
    return found


def _parameters(signature):
    """The positional ones, the keyword-only ones, and whether it takes * and **."""
    found = ast.parse(f"def f{signature}: pass").body[0].args
    ordered = [(a.arg, a in found.posonlyargs) for a in found.posonlyargs + found.args]
    defaults = [None] * (len(ordered) - len(found.defaults)) + list(
        map(ast.unparse, found.defaults)
    )
    keywords = {
        a.arg: default and ast.unparse(default)
        for a, default in zip(found.kwonlyargs, found.kw_defaults, strict=True)
    }
    stars = {star for star, taken in (("*", found.vararg), ("**", found.kwarg)) if taken}
    return list(zip(ordered, defaults, strict=True)), keywords, stars


def extends(now, then):
    """Whether `now` differs from the signature `then` by new optional parameters at most."""
    if VALUE in (now, then):
        return now == then
    positional, keywords, stars = _parameters(now)
    old_positional, old_keywords, old_stars = _parameters(then)
    added = positional[len(old_positional) :]
    return (
        positional[: len(old_positional)] == old_positional
        and old_keywords.items() <= keywords.items()
        and old_stars <= stars
        and not (added and "*" in old_stars)
        and all(default for _, default in added)
        and all(keywords[name] for name in keywords.keys() - old_keywords.keys())
    )


def parsers():
    """The parser of `python -m jt_stream` and those of its commands, by command line."""
    stop = {"autospec": True, "side_effect": SystemExit}
    with mock.patch.object(argparse.ArgumentParser, "parse_args", **stop) as parse:
        try:
            runpy.run_module("jt_stream", run_name="__main__")
        except SystemExit:
            top = parse.call_args.args[0]
    (commands,) = (a.choices for a in top._actions if isinstance(a.choices, dict))
    return {"jt-stream": top} | {f"jt-stream {name}": one for name, one in commands.items()}


def flags():
    """Positional arguments go by their place, as their names are never typed."""
    found = {}
    for command, parser in parsers().items():
        places = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            default = action.default
            entry = {
                "values": action.nargs,
                "type": action.type.__name__ if action.type in (int, float, Path) else None,
                "default": list(default) if isinstance(default, tuple) else default,
                "required": action.required or None,
                "choices": action.choices and list(action.choices),
            }
            for name in action.option_strings or [f"#{places.index(action) + 1}"]:
                found[f"{command} {name}"] = {k: v for k, v in entry.items() if v is not None}
    return found
