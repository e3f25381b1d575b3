"""A drug's effect at each dose."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from scident._arguments import listing, rounded
from scident._keys import with_caution
from scident._labels import Labels
from scident._stats._hill import hill

from ._marks import symbol
from ._panel import canvas, name_rows, rows_height, title_and_key
from ._style import ACTIVITY, BLUE, GREY, SERIES, STRENGTH, count, short, with_interval
from ._tables import named, named_genes, require_result, rows_of

_MEASURES = {"drug": "% of its own full response", "gene": "fold change from controls", "programme": ACTIVITY}
_MAX_TICKS = 5
_MAX_DRUGS = 25
# The EC50s are drawn above each other in a strip over the dose axis, each with this share of the panel.
_STRIP = 0.045


def dose_response(
    result: Any,
    drug: Hashable | None = None,
    *,
    genes: Labels | None = None,
    programmes: Labels | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a drug's effect at each dose, and the fitted curve with its EC50. Both have 95% intervals.

    The dose axis is logarithmic, with the vehicle set apart at its left. If the doses do not bracket the EC50
    the fit is dashed, and if there is no trend there is no curve. The other axis is linear in expression, so
    the EC50 lies at half height.

    Parameters
    ----------
    result
        What :func:`scident.tl.dose_response` returned.
    drug
        The drug. A study of one drug needs no name. With several and no name, their strengths are compared.
    genes, programmes
        Up to four genes, or programmes, to draw. By default the effect is that on the drug's leading genes
        together, as a percentage of its plateau or, if none was found, of that at the highest dose.
    ax
        Where to draw. By default, in a new figure.
    """
    require_result(result, "tl.dose_response", "points")
    result.require_one_group()
    drugs = result.drugs["perturbation"]
    if drug is None and len(drugs) > 1 and genes is None and programmes is None:
        return _strengths(ax, result.drugs)
    drugs = drugs.tolist() if drug is None else named("drug", drug, drugs, "the study's drugs")
    if len(drugs) != 1:
        raise ValueError(f"Pass one of these as drug: {listing(drugs)}.")
    drug = drugs[0]
    summary = result.drugs.set_index("perturbation").loc[drug]
    points = result.points[(result.points["perturbation"] == drug) & (result.points["dose"] > 0)]
    if not len(points):
        raise ValueError(f"{drug!r} was not tested ({summary['status']}), so there is nothing to draw.")
    kind, fits = _fits(result, drug, genes, programmes)
    unit = summary["dose_unit"] if pd.notna(summary["dose_unit"]) else ""
    key: list[Artist] = []
    with canvas(ax, 17) as ax:
        vehicle = _dose_axis(ax, points["dose"])
        points = result.on_curve_scale(kind)
        points = points[(points["perturbation"] == drug) & (points["dose"] > 0)]
        unchanged = int(kind == "gene")
        ax.axhline(unchanged, color="black", linewidth=0.6, zorder=0)
        for place, ((name, fit), (colour, marker)) in enumerate(zip(fits.iterrows(), SERIES, strict=False)):
            own = points if kind == "drug" else points[points["feature"] == name]
            own = own.sort_values("dose")
            ax.vlines(own["dose"], own["low"], own["high"], color=colour, linewidth=1.1)
            ax.plot(own["dose"], own["value"], marker, color=colour, markersize=4.5)
            if pd.notna(fit["ec50"]):
                doses = np.geomspace(own["dose"].min(), own["dose"].max(), 100)
                share = hill(doses, np.log(fit["ec50"]), fit["hill"])
                ax.plot(doses, unchanged + (own["plateau"].iloc[0] - unchanged) * share, color=colour)
                ax.plot(fit["ec50"], own["halfway"].iloc[0], "v", color=colour, markerfacecolor="white")
                _mark_ec50(ax, fit, colour, _STRIP * (len(fits) - place))
            elif own["fitted"].notna().any():
                ax.plot(own["dose"], own["fitted"], "--", color=colour, linewidth=1)
            owner = "" if kind == "drug" else f"{with_caution(short(name, 16), fit.get('caution'))}: "
            key.append(symbol(owner + _verdict(fit, unit), colour, marker))
        if fits["ec50"].notna().any():
            key.append(Line2D([], [], color=GREY, marker="v", label="EC50 with 95% interval"))
            bottom, top = ax.get_ylim()
            ax.set_ylim(top - (top - bottom) / (1 - _STRIP * (len(fits) + 0.5)), top)
        ax.plot(vehicle, unchanged, "o", color=GREY, markersize=4.5)
        ax.set_xlabel(f"dose ({short(unit)})" if unit else "dose", parse_math=False)
        ax.set_ylabel(with_interval(_MEASURES[kind]))
        title_and_key(ax, f"Dose response: {short(drug)}", key)
    return ax


def _strengths(ax: Axes | None, drugs: pd.DataFrame) -> Axes:
    measured = drugs.dropna(subset="strength")
    if not len(measured):
        raise ValueError("No gene follows the dose of any drug, so there is nothing to compare.")
    shown = measured.nlargest(_MAX_DRUGS, "strength")
    with canvas(ax, rows_height(len(shown))) as ax:
        name_rows(ax, shown["perturbation"], "drug")
        ax.barh(np.arange(len(shown)), shown["strength"], 0.6, color=BLUE)
        ax.set_xlabel(f"strength ({STRENGTH})")
        title_and_key(ax, f"At the highest dose: {count(len(shown), len(measured), 'drugs')}")
    return ax


def _fits(
    result: Any, drug: str, genes: Labels | None, programmes: Labels | None
) -> tuple[str, pd.DataFrame]:
    """Return what kind of thing is drawn, and the fit of each by its name."""
    if genes is not None and programmes is not None:
        raise ValueError("genes and programmes have different units. Pass one of them.")
    if genes is not None:
        kind = "gene"
        table = rows_of(result.genes, "perturbation", [drug])
        names = named_genes(table, genes)
    elif programmes is not None:
        if result.programmes is None:
            raise ValueError("This study has no programmes. Pass genes, or neither.")
        kind = "programme"
        table = rows_of(result.programmes, "perturbation", [drug])
        names = named("programmes", programmes, table[kind], "the programmes")
    else:
        return "drug", rows_of(result.drugs, "perturbation", [drug])
    if len(names) > len(SERIES):
        raise ValueError(f"{len(names)} {kind}s are too many for one panel. Name up to {len(SERIES)}.")
    return kind, rows_of(table, kind, names).set_index(kind)


def _dose_axis(ax: Axes, doses: pd.Series) -> float:
    """Make a logarithmic axis with a break before the vehicle, and return the vehicle's place."""
    tested = np.unique(doses)
    gap = max(tested[-1] / tested[0], 10) ** 0.22
    vehicle = tested[0] / gap
    powers = 10.0 ** np.arange(np.ceil(np.log10(tested[0])), np.floor(np.log10(tested[-1])) + 1)
    ticks = powers if len(powers) > 1 else tested[[0, -1]]
    ticks = ticks[:: -(-len(ticks) // _MAX_TICKS)]
    ax.set(xscale="log", xlim=(vehicle / gap**0.4, tested[-1] * gap**0.3))
    ax.set_xticks([vehicle, *ticks], ["vehicle", *(f"{tick:g}" for tick in ticks)])
    ax.set_xticks([], minor=True)
    ax.axvline(vehicle * gap**0.5, color=GREY, linewidth=0.6, linestyle=":")
    return vehicle


def _mark_ec50(ax: Axes, fit: pd.Series, colour: str, height: float) -> None:
    ends = fit[["ec50_low", "ec50", "ec50_high"]].to_numpy(float)
    ax.plot(ends, [height] * 3, "v-", color=colour, markevery=[1], transform=ax.get_xaxis_transform())


def _verdict(fit: pd.Series, unit: str) -> str:
    """Give the EC50 with its interval, or say why there is none."""
    if pd.isna(fit["ec50"]):
        return str(fit["status"])
    value, low, high = (rounded(fit[name]) for name in ("ec50", "ec50_low", "ec50_high"))
    return " ".join(f"EC50 {value} {unit} ({low} to {high})".split())
