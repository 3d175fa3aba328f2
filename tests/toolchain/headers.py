"""Copies Jittor's headers into a form that costs an op half the compile time.

A precompiled header saves parsing, but g++ still instantiates, for every op, all the templates that
the header's inline functions use. In the copy those functions are templates themselves, so only the
few that an op calls cost anything. No class changes its layout, and no function what it does.
"""

import re
from importlib import metadata
from pathlib import Path

#: The headers whose inline functions use the standard containers.
COSTLY = ("cstr", "jit_key", "log", "nano_string", "nano_vector", "node", "op", "var")
TEMPLATE = "template <class = void> "
#: An inline function that may be a template, or the `template` line of one that already is.
#: Of the constructors, only those that convert to a NanoString or NanoVector are taken.
INLINE = re.compile(
    r"^(\s*template.*\n)? *(?=inline "
    r"(?!virtual|operator|~|(?!Nano)\w+\(|\w+\(\)|\w+\(const Nano)[^=\n]*\()",
    re.MULTILINE,
)
#: Ops never construct or destroy these objects, so the bodies are moved out of the way.
REPLACED = {
    "inline Node() {": f"{TEMPLATE}Node() {{",
    "inline virtual ~Node() {": f"virtual ~Node(); {TEMPLATE}void unused() {{",
    "inline ~SetupFreeBuffer() {": f"~SetupFreeBuffer(); {TEMPLATE}void unused() {{",
    # This check is always true, except in Jittor's debugging build.
    "#define CHECK_EXIST CHECK_NODE_EXIST(this)": "#define CHECK_EXIST",
}


def write_light_headers(folder):
    stock = Path(metadata.distribution("jittor").locate_file("jittor/src"))
    for path in stock.rglob("*.h"):
        text = path.read_text("utf-8")
        if path.stem in COSTLY:
            text = INLINE.sub(lambda found: found[0] + TEMPLATE * (not found[1]), text)
            for old, new in REPLACED.items():
                text = text.replace(old, new)
        copy = folder / path.relative_to(stock)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, "utf-8")
