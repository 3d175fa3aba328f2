"""The classes of a segmentation: found in its labels, and turned back into the labels' values."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.opened import Opened, derived_labels
from ...images.regions.shapes import BACKGROUND
from ...images.writers.maps import Style, integer_style
from ...text import listed
from .cells import NUMBER, as_number, class_order
from .label_files import LabelValues, ValueCount, class_key

#: The class number of a pixel that counts for no class. Real classes have lower numbers.
LEFT_OUT = 255
#: With this among the values to ignore, a file's nodata is a class like any other.
NO_NODATA = "none"
#: As the background, this says that every class counts.
NO_BACKGROUND = "none"


@dataclass(frozen=True)
class Legend:
    """Maps the values in label files to class numbers, and back."""

    #: Each class's name: a number, a colour as #rrggbb, or the class of GeoJSON shapes.
    names: Sequence[str]
    #: Each class's colour, if the labels had a palette.
    colours: Sequence[Sequence[int]] | None
    ignored: Sequence[str]
    #: Whether an unknown value is left out, as with --classes, and is not an error.
    is_closed: bool
    #: The names that a dataset.json gives the classes, if there is one.
    titles: Sequence[str] | None = None

    @property
    def classes(self) -> list[str]:
        """The classes' names, as the user sees them."""
        return list(self.titles or self.names)

    @classmethod
    def of(
        cls,
        counts: Sequence[ValueCount],
        ignore: Sequence[str],
        classes: Sequence[str],
        guess: bool,
    ) -> Legend:
        """Find the classes among all label files' values, under a run's settings."""
        require_one_palette([(count.name, count.colour) for count in counts])
        if in_colour := any(_kind(count.name) == "colour" for count in counts):
            counts = [c._replace(name=_as_colour(c.name, c.colour)) for c in counts]
        ignored, given = (
            [class_key(_as_colour(name) if in_colour else name) for name in names]
            for names in (ignore, classes)
        )
        found = {class_key(count.name): count for count in counts[::-1]}
        present = listed(sorted(found, key=class_order))
        if absent := sorted(set(given) - found.keys()):
            raise ValueError(f"no label has the class {listed(absent)}. They have: {present}")
        # A shape of the class "Background" stays, where what no shape covers is ignored.
        drawn = {class_key(count.name) for count in counts if count.is_drawn}
        if absent := sorted(set(ignored) - found.keys() - {NO_NODATA, *["0"] * bool(drawn)}):
            message = f"no label has {listed(absent)} to ignore. They have: {present}"
            if "name" in map(_kind, absent) and not guess:  # it may be misspelt
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        real = {class_key(count.name) for count in counts if not count.is_nodata}
        dropped = set(ignored) - (drawn & {"0"})
        if NO_NODATA not in ignored and len(real - dropped) == 1 < len(found.keys() - dropped):
            ignored.append(NO_NODATA)
            warnings.warn(
                "the labels have one class beside their nodata, which is therefore taken as the "
                "other. Pass --ignore none to confirm this.",
                stacklevel=2,
            )
        keys = set(given or (found if NO_NODATA in ignored else real)) - dropped
        order = sorted(keys, key=class_order)
        if not 2 <= len(keys) <= LEFT_OUT - 1:
            raise ValueError(
                f"the labels have {len(keys)} class(es) ({listed(order)}), and segmentation takes "
                f"2 to {LEFT_OUT - 1}. Check the files, and --ignore and --classes."
            )
        names = [found[key].name for key in order]
        if "0" in keys:
            is_named = any(_kind(name) == "name" for name in names if class_key(name) != "0")
            names[order.index("0")] = BACKGROUND if is_named else "0"
        colours: Any = [found[key].colour for key in order]
        return cls(names, colours if all(colours) else None, ignored, bool(given))

    def number_of(
        self, name: str, is_nodata: bool, colour: Sequence[int] | None, is_drawn: bool
    ) -> int | None:
        """Return the class number of a value, `LEFT_OUT`, or None if the value is unknown."""
        name = _as_colour(name, colour) if _kind(self.names[0]) == "colour" else name
        key, keys = class_key(name), list(map(class_key, self.names))
        if is_nodata and NO_NODATA not in self.ignored and not (self.is_closed and key in keys):
            return LEFT_OUT
        if key in keys and (is_drawn or key not in self.ignored):
            return keys.index(key)
        return LEFT_OUT if self.is_closed or key in self.ignored else None

    def number(self, count: ValueCount) -> int | None:
        return self.number_of(count.name, count.is_nodata, count.colour, count.is_drawn)

    def numbered(self, codes: LabelValues, valid: Opened | None) -> Opened:
        """Return a file's labels as class numbers, with the image's missing pixels left out."""

        @functools.cache
        def number(code: float) -> int:
            facts = codes.name(code), code == codes.nodata, codes.colour(code), codes.is_drawn
            return LEFT_OUT if (found := self.number_of(*facts)) is None else found

        def numbers(values: NDArray[Any], kept: Any = 1) -> NDArray[np.uint8]:
            distinct = np.unique(values[counts := np.isfinite(values) & (kept > 0)])
            table = np.array([*map(number, distinct.tolist()), LEFT_OUT], np.uint8)
            return table[np.where(counts, np.searchsorted(distinct, values), -1)]

        return derived_labels([codes.opened, *filter(None, [valid])], numbers)

    def table(self, nodata: float | None) -> tuple[NDArray[Any], Style]:
        """Return the band values to write for each class number, and the map's style.

        The map keeps the input's `nodata`, if that is no class and fits the classes' dtype.
        """
        kinds = set(map(_kind, self.names))
        if is_rgb := kinds == {"colour"}:
            values = np.array([list(bytes.fromhex(name[1:])) for name in self.names])
        elif kinds == {"number"}:
            values = np.array([[as_number(name)] for name in self.names])
        else:
            values = np.arange(len(self.names))[:, None] + (BACKGROUND not in self.names)
        style = Style(np.dtype(np.float32), np.nan)
        if not (values % 1).any():
            style = integer_style(set(values.ravel().tolist()), nodata)
        dtype, free = style.dtype, style.nodata
        table = np.full((LEFT_OUT + 1, values.shape[1]), free, dtype)
        table[: len(values)] = values
        palette = None
        if dtype == np.uint8 and not is_rgb:
            palette = dict(zip(table[:, 0].tolist(), self.palette().tolist(), strict=False))
        return table.T, Style(dtype, free, palette, is_rgb=is_rgb)

    def palette(self) -> NDArray[np.uint8]:
        """Return each class's colour: that of its labels, or else black and then bright ones."""
        from matplotlib import colormaps  # slow to import

        if set(map(_kind, self.names)) == {"colour"}:
            return np.array([list(bytes.fromhex(name[1:])) for name in self.names], np.uint8)
        if self.colours:
            return np.array(self.colours, np.uint8)
        bright = colormaps["tab20"](np.r_[2:20:2, 0, 1:20:2], bytes=True)[:, :3]
        first = [[0, 0, 0]] * (class_key(self.names[0]) == "0")
        return np.array([*first, *np.resize(bright, (len(self.names) - len(first), 3))], np.uint8)


def background_of(names: Sequence[str], chosen: str | None) -> int | None:
    """Return the position of the background class: the one `chosen`, or else 0 or black."""
    keys = list(map(class_key, names))
    if chosen is None or chosen == NO_BACKGROUND:
        usual = (keys.index(key) for key in ("0", "#000000") if key in keys and not chosen)
        return next(usual, None)
    if class_key(chosen) not in keys:
        raise ValueError(f"no label has the background {chosen}. They have: {listed(names)}")
    return keys.index(class_key(chosen))


def require_one_palette(entries: Sequence[tuple[str, Sequence[int] | None]]) -> None:
    """Refuse files that number their colours differently, as after a program shrinks a PNG."""
    pairs = {(name, tuple(colour)) for name, colour in entries if colour}
    by_name, by_colour = (Counter(pair[part] for pair in pairs) for part in (0, 1))
    for name, colour in sorted(pairs):
        if by_name[name] > 1 and by_colour[colour] > 1:
            raise ValueError(
                f"the labels' palettes differ: the colour {_as_colour(name, colour)} is the number "
                f"{name} in only some files. Save all as RGB, or with one palette."
            )


def _as_colour(name: str, colour: Sequence[int] | None = None) -> str:
    """Name a grey value or a palette index as a colour, to match label files that are in RGB."""
    if colour or (name.isdecimal() and int(name) < 256):
        return f"#{bytes(colour or [int(name)] * 3).hex()}"
    return name


def _kind(name: str) -> str:
    is_colour = len(name) == 7 and name[0] == "#" and set(name[1:]) <= set("0123456789abcdef")
    return "colour" if is_colour else "number" if NUMBER.fullmatch(name) else "name"
