"""The report's picture of the front, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 300, 70, 530, 12, 256


def _axis(values: Iterable[float], start: float, end: float) -> tuple[Callable[[float], float], list[float]]:
    """A map from values to pixels, and round values to mark."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    pad = 0.06 * (high - low or abs(high) or 1)
    low, high = low - pad, high + pad
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 7)
    ticks = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1), ticks


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    finite = all(map(math.isfinite, (x1, y1, x2, y2)))
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>' if finite else ""


def _dot(kind: str, x: float, y: float) -> str:
    return f'<circle class="{kind}" cx="{x}" cy="{y}" r="5"/>' if math.isfinite(x + y) else ""


def _text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def chart(facts: dict[str, Any]) -> str:
    """Error against the gap or ratio. It holds no text from the user's data."""
    name = "ratio" if facts["measure"] == "ratio" else "gap"
    across, up, fit = facts["overall"][name], facts["overall"]["error"], facts["fit"]
    fit = fit if fit and fit["is_audited_criterion"] else None
    front = list(zip(fit["front"][name], fit["front"]["error"], strict=True)) if fit else []
    front = [point for point in front if math.isfinite(sum(point))]
    chosen = [(fit["chosen"][name], fit["chosen"]["error"])] if fit else []
    goal = {facts["measure"]: [facts["bound"]]}
    xs, ys = ([end for figure in pair.values() for end in figure.values()] for pair in (across, up))
    x, x_ticks = _axis([*xs, *(p[0] for p in front + chosen), *goal.get(name, [])], _LEFT, _RIGHT)
    y, y_ticks = _axis([*ys, *(p[1] for p in front + chosen), *goal.get("error", [])], _BOTTOM, _TOP)
    shapes = [_line("grid", x(t), _TOP, x(t), _BOTTOM) + _text(f"{t:.4g}", x(t), _BOTTOM + 16) for t in x_ticks]
    shapes += [
        _line("grid", _LEFT, y(t), _RIGHT, y(t)) + _text(f"{t:.4g}", _LEFT - 6, y(t) + 4, "end") for t in y_ticks
    ]
    shapes += [_line("goal", x(value), _TOP, x(value), _BOTTOM) for value in goal.get(name, [])]
    shapes += [_line("goal", _LEFT, y(value), _RIGHT, y(value)) for value in goal.get("error", [])]
    shapes.append(f'<polyline class="front" points="{" ".join(f"{x(a)},{y(b)}" for a, b in front)}"/>')
    shapes += [_dot("chosen", x(a), y(b)) for a, b in chosen]
    for when in ("before", "after"):
        a, b = across[when], up[when]
        shapes += [
            _line(when, x(a["low"]), y(b["value"]), x(a["high"]), y(b["value"])),
            _line(when, x(a["value"]), y(b["low"]), x(a["value"]), y(b["high"])),
            _dot(when, x(a["value"]), y(b["value"])),
        ]
    keys = [("after", "the head, on these rows"), ("before", "the baseline, on these rows"), ("goal", "the goal")]
    keys += [("front", "the front, in the fit"), ("chosen", "the chosen point, in the fit")] if fit else []
    for index, (kind, label) in enumerate(keys):
        height = _TOP + 14 + 22 * index
        mark = _line(kind, _RIGHT + 18, height, _RIGHT + 38, height) if kind in ("goal", "front") else ""
        shapes += [mark or _dot(kind, _RIGHT + 28, height), _text(label, _RIGHT + 46, height + 4, "start")]
    shapes.append(_text(f"{name} between groups", (_LEFT + _RIGHT) / 2, _HEIGHT - 6))
    shapes.append(f'<g transform="rotate(-90)">{_text("error", -(_TOP + _BOTTOM) / 2, 12)}</g>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error against {name}">{"".join(shapes)}</svg>'
