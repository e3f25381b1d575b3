"""How each response unfolds over time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Effects, Engine, Signatures
from scident._keys import HIT, NO_EFFECT, OK
from scident._selection import Cells
from scident._stats._fdr import qvalues, simes
from scident._stats._hypothesis import Alternative, Hypothesis
from scident.io._gene_sets import GeneSets

from ._feature_rows import chosen
from ._gene_table import GeneTable
from ._grouped_table import GroupedTable
from ._groups import Groups
from ._hit_rows import with_status
from ._inputs import DesignOrModel, engine_of, given_design
from ._question import Question
from ._signatures import as_signatures, matched_sets

# In a trend, a time point with this many cells has half the weight of one with very many.
_HALF_WEIGHT = 50
_RESPONSE = ["response", "response_low", "response_high"]
_KEYS = ["perturbation", "gene"]
_TEST = ["pvalue", "qvalue"]
_OF_TARGETS = [*_RESPONSE, *_TEST, "n_genes", "n_cells", "status"]
_OF_GENES = ["gene", "gene_id", "log2_fold_change", "standard_error", "mean_control", *_TEST, "surely_small"]
_OF_TRENDS = [*_KEYS, "gene_id", "slope", "standard_error", *_TEST]


@dataclass(frozen=True, repr=False)
class TimeCourse:
    """Each target's response at each time, and its trend. Times are numbers, in the ``time_unit``.

    A response, and its tests, leave out the target's own gene. That of gene sets has no size.

    Attributes
    ----------
    targets
        A row for each ``perturbation``, the largest response first. ``first_time`` is the earliest time at
        which it is a hit, and ``peak_time`` that of its largest ``response`` among those. ``pvalue`` and
        ``qvalue`` are for a trend in any gene, of which ``n_genes`` have one. The ``status`` is ``grows``,
        ``fades``, ``no trend found``, or ``few times`` if under two could be tested.
    points
        A row for each ``perturbation`` and ``time``, with ``pvalue``, ``qvalue``, ``n_cells`` and ``status``
        as in :func:`hits`. ``response``, from ``response_low`` to ``response_high``, is its ``effect``.
        ``n_genes`` counts the genes that changed.
    genes
        A row for each ``perturbation`` and ``gene``, or ``signature``. ``slope`` is how much the log2 fold
        change rises in one unit of time, with its ``standard_error``, ``pvalue`` and ``qvalue``.
        ``first_time`` is the earliest time at which the gene changed.
    gene_points
        The rows of :func:`genes` at each ``time``.
    """

    targets: pd.DataFrame
    points: pd.DataFrame
    genes: pd.DataFrame
    gene_points: pd.DataFrame
    time_unit: str

    def __repr__(self) -> str:
        counts = self.targets["status"].value_counts()
        return f"TimeCourse ({', '.join(f'{status}: {n:,}' for status, n in counts.items())})"


def time_course(
    adata: AnnData,
    model: DesignOrModel,
    *,
    gene_sets: GeneSets | None = None,
    groupby: str | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    fdr: float = 0.05,
    indices: Cells = None,
) -> TimeCourse:
    """Follow each response over time: when it first shows, when it peaks, and whether it grows or fades.

    Each time is tested by itself. The trend is the slope of a straight line through a gene's log fold
    changes, so a response that comes and goes may have none: read its points.

    Parameters
    ----------
    adata, model, groupby, fdr, indices
        As in :func:`hits`. The design needs a ``time_key``.
    gene_sets
        Follow these :func:`signatures`, in place of genes.
    min_effect, alternative
        As in :func:`genes`, for the test at each time.
    """
    design = given_design(model)
    design.require_counts("tl.time_course")
    require_rate(fdr=fdr)
    hypothesis = Hypothesis(min_effect, alternative)
    if design.time_key is None:
        raise ValueError("The design has no time_key. Name the obs column with each cell's time point.")
    if groupby == design.time_key:
        raise ValueError(f"groupby={groupby!r} holds the times themselves. Leave it out.")
    engine = engine_of(adata, model, indices)
    sets = matched_sets(engine, gene_sets)
    if groupby is None:
        return _followed(adata, engine, hypothesis, fdr, sets)
    return Groups(adata, engine, groupby).each(
        lambda part, rate: _followed(adata, part, hypothesis, rate, sets), fdr
    )


def _followed(
    adata: AnnData, engine: Engine, hypothesis: Hypothesis, fdr: float, sets: Signatures | None
) -> TimeCourse:
    times = engine.screen.times
    assert times is not None
    value = pd.Series(times.values, times.labels.categories)
    question = Question(adata, engine, groupby=engine.design.time_key).in_sets(sets)
    tests = {name: _without_own_genes(effects, hypothesis) for name, effects in question.by_group.items()}
    points = with_status(question.stack(tests).join(question.layout), fdr, HIT, NO_EFFECT)
    rows = GroupedTable(question, hypothesis, chosen()).plain().dropna(subset="gene")
    changed = rows[rows["qvalue"] <= fdr].astype(dict.fromkeys([*_KEYS, "group"], object))
    points["n_genes"] = changed.value_counts(["perturbation", "group"]).reindex(points.index, fill_value=0)
    points = _by_time(points.reset_index(), value, _OF_TARGETS)

    trend = question.contrasted(_slopes(question.layout, value))
    genes = GeneTable(trend, trend.measured, Hypothesis()).whole().dropna(subset="gene")
    genes = genes.rename(columns={"log2_fold_change": "slope"}).filter(_OF_TRENDS).reset_index(drop=True)
    first = changed.assign(first_time=changed["group"].map(value)).groupby(_KEYS)["first_time"].min()
    genes["first_time"] = first.reindex(pd.MultiIndex.from_frame(genes[_KEYS].astype(object))).to_numpy(float)
    targets = _peaks(points).reindex(question.index).join(_trends(trend, genes, rows, fdr))
    targets["status"] = targets["status"].fillna("few times")
    return TimeCourse(
        targets.sort_values("response", ascending=False, kind="stable").reset_index(),
        points,
        as_signatures(genes, question),
        as_signatures(_by_time(rows, value, _OF_GENES), question),
        times.unit,
    )


def _peaks(points: pd.DataFrame) -> pd.DataFrame:
    """Return each target's first time as a hit, and its largest response as one."""
    hits = points[points["status"] == HIT].sort_values(["response", "pvalue"], ascending=[False, True])
    return hits.groupby("perturbation").agg(
        first_time=("time", "min"), peak_time=("time", "first"), response=("response", "first")
    )


def _trends(trend: Effects, genes: pd.DataFrame, rows: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Return each target's test for a trend. It grows if its genes move on as they have moved in ``rows``."""
    table = _without_own_genes(trend, Hypothesis())[["pvalue"]].dropna()
    table["qvalue"] = qvalues(table["pvalue"])
    genes = genes.astype(dict.fromkeys(_KEYS, object))
    table["n_genes"] = (genes["qvalue"] <= fdr).groupby(genes["perturbation"]).sum().astype("Int64")
    others = genes[genes["gene"] != genes["perturbation"]]
    leading = others[(others["qvalue"] <= fdr) | ~others["perturbation"].duplicated()].set_index(_KEYS)
    mean = rows.groupby(_KEYS, observed=True)["score"].mean().reindex(leading.index)
    growth = (mean * leading["slope"] / leading["standard_error"]).groupby("perturbation").sum()
    cases = [table["qvalue"] > fdr, growth.reindex(table.index) > 0]
    return table.assign(status=np.select(cases, ["no trend found", "grows"], "fades").astype(object))


def _without_own_genes(effects: Effects, hypothesis: Hypothesis) -> pd.DataFrame:
    """Return each target's response and its test, in the features other than its own genes."""
    table = pd.DataFrame(np.nan, effects.table.index, [*_RESPONSE, "pvalue"])
    screen = effects.screen
    local = screen.own_genes + screen.neighbours
    for name, row in effects.rows.items():
        tests = effects.genes.rows(row).under(hypothesis, effects.weights)
        own = local[screen.targets.get_loc(name)].indices if effects.var is screen.var else []
        others = (tests.pvalue / effects.weights)[~np.isin(effects.columns, own)]
        has_shift = hypothesis.is_plain and np.isfinite(tests.response)
        pvalue = tests.other_genes if has_shift else simes(others) if len(others) else 1
        table.loc[name] = [*(getattr(tests, column) for column in _RESPONSE), pvalue]
    return table


def _slopes(layout: pd.DataFrame, value: pd.Series) -> dict[str, dict[str | None, float]]:
    """Return each target's weights on its times, which give the slope of a line by weighted least squares."""
    slopes = {}
    for name, rows in layout[layout["status"] == OK].groupby("perturbation", sort=False):
        times = value[rows.index.get_level_values("group")]
        if len(times) > 1:
            weight = (rows["n_matched"] / (rows["n_matched"] + _HALF_WEIGHT)).to_numpy()
            centred = times - np.average(times, weights=weight)
            slopes[name] = (weight * centred / (weight @ centred**2)).to_dict()
    return slopes


def _by_time(rows: pd.DataFrame, value: pd.Series, columns: list[str]) -> pd.DataFrame:
    rows = rows.assign(time=value[rows["group"]].to_numpy())
    return rows.filter(["perturbation", "time", *columns]).reset_index(drop=True)
