"""A figure as a small page that needs no network and no scripts: an SVG, with a tooltip on each mark.

Where a copy of plotly.min.js lies beside the page, the same figure is drawn by that, and can be zoomed.
A figure's texts are already escaped.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from plotly.colors import sample_colorscale
from plotly.graph_objects import Figure

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 860, 520, 80, 70, 430
_CELL, _LETTER = 16, 6.2
_MARKS = {
    "circle": '<circle r="4.5" fill="{0}"/>',
    "circle-open": '<circle r="10" fill="none" stroke="{0}" stroke-width="3"/>',
    "diamond": '<path d="M0-7 7 0 0 7-7 0z" fill="{0}"/>',
    "square-open": '<path d="M-7-7H7V7H-7z" fill="none" stroke="{0}" stroke-width="2"/>',
    "x-thin-open": '<path d="M-7-7 7 7M-7 7 7-7" stroke="{0}"/>',
}
Scale = Callable[[float], float]


def _text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text transform="translate({x:.1f} {y:.1f}){more}" text-anchor="{anchor}">{words}</text>'


def _line(points: Any, colour: str, dashed: Any = False) -> str:
    path, dashes = " ".join(f"{x:.1f},{y:.1f}" for x, y in points), ' stroke-dasharray="5 4"' * bool(dashed)
    return f'<polyline points="{path}" fill="none" stroke="{colour}"{dashes}/>'


def _axis(values: list[float], start: float, end: float, from_zero: bool) -> tuple[Scale, np.ndarray]:
    low, high = 0 if from_zero else min(values), max(values)
    room = 0.06 * (high - low) or 1e-3 * (abs(high) or 1)
    low, high = low - room * (not from_zero), high + room
    unit = 10 ** np.floor(np.log10((high - low) / 7))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= (high - low) / 7)
    ticks = np.arange(np.ceil(low / step), high / step) * step + 0.0
    return lambda value: start + (value - low) / (high - low) * (end - start), ticks


def _trace(trace: Any, across: Scale, up: Scale) -> Iterator[str]:
    points = [(across(x), up(y)) for x, y in zip(trace.x, trace.y, strict=True)]
    if trace.mode == "lines":
        before = [points[0], *points] if points else []
        yield _line(
            [p for (x, y), (_, last) in zip(points, before, strict=False) for p in ((x, last), (x, y))], "#2166ac"
        )
        return
    colour = trace.marker.color
    bars = zip(trace.x, trace.y, np.nan_to_num(trace.error_x.array), np.nan_to_num(trace.error_y.array), strict=True)
    for x, y, wide, tall in bars if trace.error_y.visible else ():
        yield _line([(across(x - wide), up(y)), (across(x + wide), up(y))], colour)
        yield _line([(across(x), np.clip(up(y + side), _TOP, _BOTTOM)) for side in (-tall, tall)], colour)
    for (x, y), words in zip(points, trace.hovertext, strict=True):
        tip, mark = re.sub("</?b>", "", words).replace("<br>", "\n"), _MARKS[trace.marker.symbol or "circle"]
        yield f'<g class="point" transform="translate({x:.1f} {y:.1f})"><title>{tip}</title>{mark.format(colour)}</g>'


def _scatter(figure: Figure) -> tuple[float, float, list[str]]:
    layout, right = figure.layout, _WIDTH - 20
    level = [shape for shape in layout.shapes if "domain" in shape.xref]
    upright = [shape for shape in layout.shapes if "domain" not in shape.xref]
    across, columns = _axis([*(x for t in figure.data for x in t.x), *(s.x0 for s in upright)], _LEFT, right, True)
    up, rows = _axis([*(y for t in figure.data for y in t.y), *(s.y0 for s in level)], _BOTTOM, _TOP, False)
    parts = [_text(_LEFT, 48, layout.title.subtitle.text, "start")]
    for x in columns:
        parts += _line([(across(x), _TOP), (across(x), _BOTTOM)], "#e8ebf0"), _text(across(x), _BOTTOM + 16, f"{x:g}")
    for y in rows:
        parts += _line([(_LEFT, up(y)), (right, up(y))], "#e8ebf0"), _text(_LEFT - 6, up(y) + 4, f"{y:.8g}", "end")
    parts += [_line([(_LEFT, up(s.y0)), (right, up(s.y0))], s.line.color, True) for s in level]
    parts += [_line([(across(s.x0), _TOP), (across(s.x0), _BOTTOM)], s.line.color, True) for s in upright]
    for note in layout.annotations:
        place = (right, up(note.y) - 4) if "domain" in note.xref else (across(note.x) - 4, _TOP - 4)
        parts.append(_text(place[0], place[1], note.text, "end"))
    parts.append(_text((_LEFT + right) / 2, _BOTTOM + 38, layout.xaxis.title.text))
    parts.append(_text(14, (_TOP + _BOTTOM) / 2, layout.yaxis.title.text, more=" rotate(-90)"))
    at = float(_LEFT)
    for trace in figure.data:
        parts += _trace(trace, across, up)
        if trace.mode == "markers" and len(trace.x):
            mark = _MARKS[trace.marker.symbol or "circle"].format(trace.marker.color)
            parts += f'<g transform="translate({at} 497)">{mark}</g>', _text(at + 15, 501, trace.name, "start")
            at += 45 + _LETTER * len(trace.name)
    return _WIDTH, _HEIGHT, parts


def _heat_map(figure: Figure) -> tuple[float, float, list[str]]:
    [heat] = figure.data
    z = np.asarray(heat.z, float)
    detail = _text(_LEFT, 44, figure.layout.title.subtitle.text, "start")
    if not np.isfinite(z).any():
        return _WIDTH, 60, [detail]
    left, top = 10 + _LETTER * max(map(len, heat.y)), 90 + 0.87 * _LETTER * max(map(len, heat.x))
    low, span, colours = np.nanmin(z), np.nanmax(z) - np.nanmin(z) or 1, sample_colorscale("YlOrRd", 32)
    parts = [f"<style>rect{{width:{_CELL - 1}px;height:{_CELL - 1}px}}.estimate{{pointer-events:none}}</style>", detail]
    parts += [f'<rect x="{_LEFT + 60 + 8 * i}" y="56" fill="{colour}"/>' for i, colour in enumerate(colours)]
    parts += (
        _text(_LEFT + 55, 68, f"{10**low:.1g}", "end"),
        _text(_LEFT + 330, 68, f"{10 ** np.nanmax(z):.1g}: distortion, on a log scale", "start"),
    )
    parts += [_text(left + _CELL * (i + 0.7), top - 4, name, "start", " rotate(-60)") for i, name in enumerate(heat.x)]
    for row, name in enumerate(heat.y):
        parts.append(_text(left - 4, top + _CELL * row + 11, name, "end"))
        for column in np.flatnonzero(np.isfinite(z[row])):
            colour, (value, saved) = colours[round((z[row, column] - low) / span * 31)], heat.customdata[row][column]
            mark = heat.text[row][column]
            tip = f"<title>{heat.x[column]}: {mark}{value:.3g}, saves {saved:.2g} ms</title>"
            parts.append(
                f'<rect x="{left + _CELL * column:.0f}" y="{top + _CELL * row:.0f}" fill="{colour}">{tip}</rect>'
            )
            if mark:
                x, y = left + _CELL * column + 4, top + _CELL * row + 11
                parts.append(f'<text class="estimate" x="{x:.0f}" y="{y:.0f}">{mark}</text>')
    return max(700, left + _CELL * len(heat.x) + 0.6 * top), top + _CELL * len(heat.y) + 10, parts


def page(figure: Figure) -> str:
    width, height, parts = (_heat_map if figure.data[0].type == "heatmap" else _scatter)(figure)
    title = f'<text x="{_LEFT}" y="26" font-size="17">{figure.layout.title.text}</text>'
    svg = f'<svg viewBox="0 0 {width:.0f} {height:.0f}" style="max-width:{width:.0f}px">{title}{"".join(parts)}</svg>'
    zoomable = figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False})
    upgrade = "document.body.replaceChildren(document.importNode(document.querySelector('template').content, true))"
    return (
        '<!doctype html><meta charset="utf-8"><body style="font:11px sans-serif;background:#fff;fill:#2a3f5f">'
        f'{svg}<template>{zoomable}</template><script src="plotly.min.js" onload="{upgrade}"></script>'
    )
