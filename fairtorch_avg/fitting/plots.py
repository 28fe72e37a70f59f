"""Pictures of a front."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..criteria.config import describe
from ..evidence.intervals import Trial, read_confidence
from .record import thinned

if TYPE_CHECKING:
    from .front import ParetoFront

_NAMED_AT_MOST = 8
_BAND_POINTS = 12
_BLUE, _ORANGE, _GREY, _RED = "#0072b2", "#e69f00", "#555555", "#d55e00"


def _axes(ax: Axes | None) -> tuple[Figure, Axes]:
    # A figure made without pyplot needs no display, and is freed like any object.
    ax = Figure(figsize=(6.4, 4.4), dpi=130, layout="constrained").subplots() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def _band(ax: Axes, front: ParetoFront, confidence: float, colour: str) -> None:
    """Shade what the points' intervals of gap and error sweep over."""
    if front.problem is None or front.problem.inputs is None:
        return
    points = thinned(front.useful_points, _BAND_POINTS)
    if not len(points):
        return
    found = Trial.of(front.problem, points).overall(confidence)
    (left, right), (bottom, top) = found["gap"], found["error"]
    if np.isnan(left).any():
        return
    between = np.linspace(0, len(points) - 1, 20 * len(points))
    left, right, bottom, top = (np.interp(between, range(len(points)), end) for end in (left, right, bottom, top))
    gaps = np.linspace(left.min(), right.max(), 200)
    covers = (left <= gaps[:, None]) & (gaps[:, None] <= right)
    low, high = np.where(covers, bottom, np.inf).min(1), np.where(covers, top, -np.inf).max(1)
    label = f"{100 * confidence:g}% intervals" + (", optimistic: fitted on these rows" if front.is_in_sample else "")
    ax.fill_between(gaps, low, high, color=colour, alpha=0.15, lw=0, label=label)


def plot_front(front: ParetoFront, validation: ParetoFront | None, confidence: float | None, ax: Axes | None) -> Figure:
    figure, ax = _axes(ax)
    order = np.argsort(front.points["gap"], kind="stable")
    for shown, label, colour in ((front, front.rows_name, _BLUE), (validation, "validation", _ORANGE)):
        if shown is not None:
            ax.plot(shown.points["gap"][order], shown.points["error"][order], ".-", ms=4, color=colour, label=label)
            if confidence is not None:
                _band(ax, shown, read_confidence(confidence), colour)
    backbones = front.backbones
    ax.scatter(backbones["gap"], backbones["error"], marker="s", s=26, color=_GREY, label="backbones alone", zorder=3)
    if len(backbones) <= _NAMED_AT_MOST:
        for rank, index in enumerate(np.argsort(backbones["error"])):
            ax.annotate(
                _literal(front.members[index]),
                (backbones["gap"][index], backbones["error"][index]),
                xytext=(10, 4 + 11 * rank),
                textcoords="offset points",
                fontsize=8,
                color=_GREY,
                arrowprops={"arrowstyle": "-", "color": _GREY, "lw": 0.4},
            )
    baseline = "best constant" if front.recipe.layout.options.positive_rate is None else "random decisions"
    ax.axhline(front.constant_error, color=_GREY, ls=":", label=baseline)
    if front.chosen is not None:
        point, label = front.chosen.point, f"chosen ({front.chosen.goal})"
        ax.scatter(point["gap"], point["error"], marker="*", s=220, color=_RED, ec="white", label=label, zorder=4)
    ax.margins(x=0.14, y=0.08)
    ax.set_xlim(left=-0.03 * ax.get_xlim()[1])
    ax.set(xlabel="gap between groups", ylabel="error", title=_literal(describe(front.recipe.criterion)))
    ax.legend(fontsize=9, edgecolor="none", framealpha=1)
    return figure


def plot_weights(front: ParetoFront, ax: Axes | None) -> Figure:
    figure, ax = _axes(ax)
    order = np.argsort(front.points["gap"], kind="stable")
    gap, weights = front.points["gap"][order], front.points.weights[order]
    named = np.sort(np.argsort(-np.abs(weights).max(0))[:10])
    ax.plot(
        gap, np.delete(weights, named, 1) if len(named) < weights.shape[1] else gap * np.nan, color="#cccccc", lw=0.6
    )
    lines = ax.plot(gap, weights[:, named])
    if front.chosen is not None:
        ax.axvline(front.chosen.point["gap"][0], color=_RED, ls=":")
    ax.set(xlabel="gap between groups", ylabel="weight", title="Weights along the front")
    names = [_literal(front.members[index]) for index in named]
    ax.legend(lines, names, frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
