"""The page's drawings, as inline SVG. The style sheet colours them."""

import math
from collections.abc import Callable, Sequence
from html import escape

import numpy as np

from quantize.diagnosis.findings import LayerFindings
from quantize.diagnosis.histograms import LevelHistogram
from quantize.report.compare import decibels, percent
from quantize.training.history import History

_LEFT, _RIGHT = 56, 12
_HIGHEST_DB = 80
_MOST_DRAWN_LEVELS = 32
_Scale = Callable[[float], float]


def text(name: str) -> str:
    """Escape a name from a model, for use in an element or in an attribute."""
    return escape("".join(each if each.isprintable() else "?" for each in name))


def _scale(low: float, high: float, start: float, end: float) -> _Scale:
    return lambda value: round(start + (value - low) / (high - low or 1) * (end - start), 1)


def _ticks(low: float, high: float, most: int = 5) -> list[float]:
    """Return round numbers that enclose the range."""
    rough = (high - low or abs(high) or 1) / (most - 1)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * number for number in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _axis(ticks: list[float], y: _Scale, width: int, label: Callable[[float], str]) -> str:
    return "".join(
        f'<line class="rule" x1="{_LEFT}" x2="{width - _RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>'
        f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{label(tick)}</text>'
        for tick in ticks
    )


def _curve(points: Sequence[tuple[float, float]], radius: float) -> str:
    line = " ".join(f"{x},{y}" for x, y in points)
    dots = "".join(f'<circle class="dot" cx="{x}" cy="{y}" r="{radius}"/>' for x, y in points)
    return f'<polyline class="curve" points="{line}"/>{dots}'


def _svg(width: int, height: int, label: str, body: str) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{body}</svg>'


def network_chart(layers: list[LayerFindings], culprits: set[str], width: int) -> str:
    """Draw the SQNR after each layer, and below it each layer's share of the damage. A column links to its row."""
    x = _scale(-0.5, len(layers) - 0.5, _LEFT, width - _RIGHT)
    known = {n: min(each.sqnr_db, _HIGHEST_DB) for n, each in enumerate(layers) if each.sqnr_db is not None}
    upper = _ticks(min(known.values(), default=0), max(known.values(), default=0))
    lower = _ticks(0, max(each.damage_share or 0 for each in layers), most=3)
    y, bar = _scale(upper[0], upper[-1], 150, 28), _scale(0, lower[-1], 270, 196)
    pitch = (width - _LEFT - _RIGHT) / len(layers)
    parts = [
        f'<text class="title" x="{_LEFT}" y="14">SQNR after each layer (higher is better)</text>',
        f'<text class="title" x="{_LEFT}" y="182">Share of the damage that each layer does alone</text>',
        _axis(upper, y, width, lambda tick: f"{tick:g} dB"),
        _axis(lower, bar, width, lambda tick: f"{100 * tick:g}%"),
        _curve([(x(number), y(db)) for number, db in known.items()], min(3, round(pitch / 3, 1))),
    ]
    thickness = min(pitch * 0.75, 40)
    for number, each in enumerate(layers):
        top, kind = bar(each.damage_share or 0), "bar culprit" if each.name in culprits else "bar"
        tip = f"{number + 1}. {text(each.name)}: {decibels(each.sqnr_db)}, {percent(each.damage_share)} of the damage"
        parts.append(
            f'<a href="#layer-{number + 1}" tabindex="-1"><title>{tip}</title>'
            f'<rect class="{kind}" x="{x(number) - thickness / 2:.1f}" y="{top}" width="{thickness:.2f}" '
            f'height="{270 - top:.1f}"/>'
            f'<rect class="column" x="{x(number - 0.5)}" y="22" width="{pitch:.2f}" height="248"/></a>'
        )
    every = 1 if len(layers) <= 25 else int(_ticks(0, len(layers), most=21)[1])
    for number in range(every, len(layers) + 1, every):
        parts.append(f'<text x="{x(number - 1)}" y="287" text-anchor="middle">{number}</text>')
    return _svg(width, 294, "Error along the network", "".join(parts))


def training_chart(history: History, width: int) -> str:
    ticks, last = _ticks(min(history.losses.values()), max(history.losses.values())), max(history.losses)
    x, y = _scale(0, last, _LEFT + 8, width - _RIGHT - 12), _scale(ticks[0], ticks[-1], 270, 28)
    best = x(history.best_step), y(history.losses[history.best_step])
    validation_samples = "held-out samples" if history.held_out else "the training samples"
    parts = [
        f'<text class="title" x="{_LEFT}" y="14">Loss on {validation_samples}, by step</text>',
        _axis(ticks, y, width, lambda tick: f"{tick:.4g}"),
        _curve([(x(step), y(loss)) for step, loss in history.losses.items()], 3),
        f'<circle class="kept" cx="{best[0]}" cy="{best[1]}" r="7"/>',
        f'<text x="{best[0]}" y="{best[1] - 13}" text-anchor="middle">kept</text>',
        *(
            f'<text x="{x(step)}" y="287" text-anchor="middle">{step:.0f}</text>'
            for step in _ticks(0, last)
            if step <= last and step.is_integer()
        ),
    ]
    return _svg(width, 294, "Training curve", "".join(parts))


def histogram_chart(histogram: LevelHistogram) -> str:
    """Draw the counts on a log scale, as the rare values are those that decide a range."""
    width, height = 168, 36
    x = _scale(*histogram.span, 0, width)
    heights = np.log1p(histogram.counts) / (np.log1p(histogram.counts.max()) or 1) * (height - 2)
    pitch, first, last = width / len(heights), x(histogram.first), x(histogram.last)
    inside: list[str] = []
    outside: list[str] = []
    for number in np.flatnonzero(heights):
        left = number * pitch
        covered = x(histogram.first - 0.5) - pitch <= left <= x(histogram.last + 0.5)
        (inside if covered else outside).append(
            f"M{left:g} {height}v-{heights[number]:.1f}h{pitch:g}V{height}"
        )
    few = not histogram.is_float8 and histogram.last - histogram.first < _MOST_DRAWN_LEVELS
    levels = (
        range(int(histogram.first), int(histogram.last) + 1) if few else (histogram.first, histogram.last)
    )
    lines = "".join(f"M{x(level)} 0V{height}" for level in levels)
    body = (
        f'<rect class="grid" x="{first}" width="{last - first:.1f}" height="{height}"/>'
        f'<path class="inside" d="{"".join(inside)}"/><path class="outside" d="{"".join(outside)}"/>'
        f'<path class="levels" d="{lines}"/>'
    )
    return _svg(width, height, f"Histogram of {text(histogram.tensor)}", body)
