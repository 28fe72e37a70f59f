"""HTML from text. Whatever is not `Markup` is escaped, so names from the user's data stay text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """HTML that is ready to be shown."""


def join(*pieces: object) -> Markup:
    return Markup("".join(piece if isinstance(piece, Markup) else escape(str(piece)) for piece in pieces))


def tag(name: str, *children: object, kind: str = "") -> Markup:
    attribute = f' class="{escape(kind)}"' if kind else ""
    return Markup(f"<{name}{attribute}>{join(*children)}</{name}>")


def number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.3f}" if 0.01 <= abs(value) < 100 else f"{value:.4g}"


def figure(found: dict[str, float]) -> Markup:
    """A value over its interval."""
    ends = "no interval" if math.isnan(found["low"]) else f"{number(found['low'])} to {number(found['high'])}"
    return join(number(found["value"]), tag("small", ends))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    """Without a `header`, a list of named facts."""
    top = tag("thead", tag("tr", *(tag("th", name) for name in header))) if header else ""
    lines = (tag("tr", tag("th", first), *(tag("td", cell) for cell in rest)) for first, *rest in rows)
    return tag("div", tag("table", top, tag("tbody", *lines), kind="" if header else "facts"), kind="scroll")
