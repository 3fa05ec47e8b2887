"""The front and the sensitivity heat map. Plotly reads tags in any text, so users' text is escaped."""

import html
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from autoq.measure.budget import Budget, Limits
from autoq.report.text import headline
from autoq.search.ranking import Ranking

ESTIMATED = "~"
_BLUE, _GREY, _RED, _GREEN = "#2166ac", "#9aa3ad", "#c0392b", "#1b9e77"


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def _hover(row: Any, budget: Budget) -> str:
    return (
        f"<b>Trial {row.trial}</b>: {_escape(row.origin)}, on {row.runtime}<br>{row.latency_ms:.3g} ms, "
        f"{row.speedup:.2f}× eager float, {row.size_mb:.3g} MB<br>metric {row.metric:.4g}, drop {budget.show(row.drop)}"
        f"<br>distortion {row.distortion:.3g}, {row.quantized_layers} layers quantized"
    )


def front_figure(trials: pd.DataFrame, best_float: pd.DataFrame, facts: Mapping[str, Any], budget: Budget) -> go.Figure:
    x, name = Ranking.resource_of(facts["objective"], Limits(**facts["limits"])), _escape(facts["metric_name"])
    by_size, limited = x == "size_mb", facts["limits"]
    scored = trials[trials["status"] == "complete"].sort_values(x)
    base = scored[scored["origin"] == "float"]
    reference = float(base["metric"].iloc[0])
    unit = 1.0 if budget.absolute is not None else abs(reference)
    figure = go.Figure()

    def add(rows: pd.DataFrame, label: str, colour: str, bars: bool = True, **style: Any) -> None:
        thin = {"thickness": 1, "width": 0, "color": colour, "visible": bars}
        figure.add_scatter(
            x=rows[x].tolist(),
            y=rows["metric"].tolist(),
            name=label,
            hoverinfo="text",
            hovertext=[_hover(row, budget) for row in rows.itertuples()],
            error_x={"array": (rows[x] * rows["latency_noise"] * (not by_size)).tolist(), **thin},
            error_y={"array": (rows["drop_error"] * unit).tolist(), **thin},
            **{"mode": "markers", "marker": {"color": colour, "size": 8}} | style,
        )

    add(scored[~scored["on_front"]], "other trials", _GREY)
    front = scored[scored["on_front"]]
    # The front has three axes, and a line can join only those points that lead on these two.
    steps = front[front["drop"] <= front["drop"].cummin()]
    figure.add_scatter(
        x=steps[x].tolist(),
        y=steps["metric"].tolist(),
        mode="lines",
        line={"shape": "hv", "color": _BLUE},
        hoverinfo="skip",
        showlegend=False,
    )
    add(front, "front", _BLUE)
    broken = ~scored["within_limits"] | (~scored["within_budget"] & bool(facts["checks"]))
    if broken.any():
        add(
            scored[broken],
            "over a limit or budget",
            _RED,
            False,
            marker={"symbol": "x-thin-open", "size": 13, "color": _RED},
        )
    if x in limited:
        figure.add_vline(
            limited[x], line={"color": _RED, "dash": "dash"}, annotation_text="limit", annotation_font_color=_RED
        )
    add(base, "eager float", "black", False, marker={"symbol": "diamond", "size": 12, "color": "black"})
    add(best_float, "best float", "black", False, marker={"symbol": "square-open", "size": 14, "color": "black"})
    ring = {"symbol": "circle-open", "size": 20, "color": _GREEN, "line": {"width": 3}}
    delivered = best_float if best_float["delivered"].all() else scored[scored["delivered"]]
    add(delivered, f"delivered (trial {facts['trial']})", _GREEN, False, marker=ring)
    limit = reference - budget.limit * unit * (1 if facts["higher_is_better"] else -1)
    figure.add_hline(reference, line={"color": "black", "dash": "dot", "width": 1})
    figure.add_hline(limit, line={"color": _RED, "dash": "dash"}, annotation_text="budget", annotation_font_color=_RED)
    unscored = len(trials) - len(scored)
    detail = "Bars are one standard error." + (f" Not drawn: {unscored} stopped or failed." if unscored else "")
    figure.update_layout(
        template="plotly_white",
        title={
            "text": headline(facts).capitalize(),
            "subtitle": {"text": detail},
        },
        xaxis={
            "title": "size (MB)" if by_size else f"{facts['workload']['statistic']} latency (ms)",
            "rangemode": "tozero",
        },
        yaxis_title=f"{name} on validation",
        legend={"orientation": "h", "y": -0.2},
        hoverlabel={"bgcolor": "white"},
        margin={"t": 80, "r": 30},
    )
    return figure


def sensitivity_figure(profile: pd.DataFrame) -> go.Figure:
    rows = profile[profile["choice"] != "skip"]
    table, saved, measured = (
        rows.pivot(index="layer", columns="choice", values=column).reindex(rows["layer"].unique())
        for column in ("distortion", "saved_ms", "measured")
    )
    values = table.to_numpy(float)
    floor = max(np.nanmax(values, initial=0) * 1e-6, 1e-30)
    heat = go.Heatmap(
        z=np.log10(np.maximum(values, floor)),
        x=list(table.columns),
        y=[_escape(name or "(model)") for name in table.index],
        customdata=np.dstack([values, saved.to_numpy(float)]),
        text=np.where(measured.eq(False), ESTIMATED, ""),
        texttemplate="%{text}",
        colorscale="YlOrRd",
        hoverongaps=False,
        xgap=1,
        ygap=1,
        colorbar={
            "title": "distortion<br>(log scale)",
            "tickprefix": "1e",
            "dtick": 1,
            "lenmode": "pixels",
            "len": 240,
            "y": 1,
            "yanchor": "top",
        },
        hovertemplate="%{y}<br>%{x}<br>distortion %{text}%{customdata[0]:.3g}<br>saves %{customdata[1]:.3g} ms",
        name="",
    )
    detail = (
        f"Colours are on a log scale. {ESTIMATED} marks an estimate, scaled from a measured choice of the same layer."
    )
    if table.empty:
        detail = "There is no profile: no layer has a choice, or the earlier plan passed without a search."
    return go.Figure(heat).update_layout(
        template="plotly_white",
        title={"text": "Distortion at the output from quantizing one layer", "subtitle": {"text": detail}},
        height=360 + 18 * len(table),
        xaxis={"tickangle": -60, "tickfont": {"size": 10}, "dtick": 1, "showgrid": False},
        yaxis={"type": "category", "autorange": "reversed", "dtick": 1, "tickfont": {"size": 10}, "showgrid": False},
    )
