"""How each drug's effect grows with its dose."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._counts import count_matrix
from scident._effects import (
    BRACKETED,
    CURVE_COLUMNS,
    NO_TREND,
    NOT_BRACKETED,
    DoseStudy,
    Drug,
    Engine,
    listed,
    root_mean_square,
)
from scident._features import symbol_column
from scident._keys import OK
from scident._screen import Design
from scident._stats._fdr import qvalues

from ._dose_result import DoseResponse
from ._groups import Groups
from ._inputs import DesignOrModel, engine_of, given_design, is_model
from ._programme_result import Programmes
from ._programmes import programmes as find_programmes

_KINDS = {"together": "drug", "genes": "gene", "programmes": "programme"}
_POINT_COLUMNS = ["dose", "effect", "standard_error", "fitted", "n_wells", "n_cells"]


def dose_response(
    adata: AnnData,
    model: DesignOrModel,
    *,
    programmes: Programmes | bool = True,
    groupby: str | None = None,
    fdr: float = 0.05,
) -> DoseResponse:
    r"""Test each drug, gene and programme for a trend with the dose, and estimate its EC50.

    Where there is a trend, mean expression is fitted with the Hill equation,

    .. math:: \mu(d) = \mu_0 + (\mu_\infty - \mu_0) \frac{d^h}{d^h + \mathrm{EC}_{50}^h}.

    Wells are the unit: those of the design's ``replicate_key`` or, without one, a well for each drug and
    dose. One well a dose is enough, since the wells' scatter about the curve shows their noise.

    Parameters
    ----------
    adata
        The cells.
    model
        A :class:`scident.Design` with a ``dose_key``, or a model, whose design is used.
    programmes
        The result of :func:`programmes`, if you have it already. With ``True``, they are the model's, or are
        fitted. Each keeps its ``caution``. With ``False``, only drugs and genes are tested.
    groupby
        An ``obs`` column, such as the cell line. Every table then has a row for each ``group``, whose EC50s
        may differ. The programmes are those of all cells.
    fdr
        The false discovery rate at which a trend is called, and its curve reported.
    """
    design = given_design(model)
    design.require_counts("tl.dose_response")
    require_rate(fdr=fdr)
    if design.dose_key is None:
        raise ValueError("The design has no dose_key. Name the obs column with each cell's dose.")
    if not isinstance(programmes, Programmes | bool):
        raise TypeError(f"programmes is a {type(programmes).__name__}. Pass the result of tl.programmes.")
    engine = engine_of(adata, model)
    screen = engine.screen
    if screen.moi == "high":
        raise ValueError("A dose response compares wells with control wells. Set moi='low' in the design.")
    if design.doses(screen.targets).empty:
        raise ValueError(
            f"dose_key={design.dose_key!r} gives no drug a dose above 0. Is it the right column?"
        )
    study = cache(lambda part: DoseStudy(part.test))
    chosen = (
        _with_frame(adata, model, engine, programmes) if programmes and len(study(engine).tested) else None
    )
    factors = chosen and chosen.frame and chosen.frame.programmes
    weights = factors.weights if factors else pd.DataFrame()
    if groupby is None:
        found = _fitted(engine, study(engine), weights, fdr)
    else:
        groups = Groups(adata, engine, groupby)
        found = groups.each(lambda part, rate: _fitted(part, study(part), weights, rate), fdr)
    if chosen and found.programmes is not None:
        return replace(found, programmes=chosen.marked(found.programmes))
    return found


def _fitted(engine: Engine, study: DoseStudy, weights: pd.DataFrame, fdr: float) -> DoseResponse:
    screen = engine.screen
    weights = weights.reindex(screen.var.index[engine.columns].astype(str), fill_value=0.0)
    results = {drug: study.analyse(drug, weights.to_numpy(), fdr) for drug in study.tested}

    names = {"together": None, "genes": screen.genes[engine.columns], "programmes": weights.columns}
    tables = {part: _table(results, part, features, study.table) for part, features in names.items()}
    genes = tables["genes"]
    genes.insert(genes.columns.get_loc("qvalue") + 1, "qvalue_screen", genes["qvalue"])
    genes["qvalue"] = _listed(
        genes["pvalue"].to_numpy().reshape(-1, len(engine.columns)), tables["together"]["qvalue"]
    )
    if engine.within is not None and results:
        _add_within(tables, DoseStudy(engine.within.test), list(results), len(engine.columns))
    points = [_points(results, part, table, fdr) for part, table in tables.items()]
    together, genes, by_programme = (_judged(table, fdr) for table in tables.values())

    genes = genes.rename(columns={"feature": "gene"})
    if symbol_column(screen.var) is not None:
        genes.insert(2, "gene_id", genes["gene"].map(dict(zip(screen.genes, screen.var.index, strict=True))))
    return DoseResponse(
        drugs=_drug_table(study.table, together.assign(strength=_strengths(results, genes, fdr)), genes, fdr),
        genes=genes.sort_values(["perturbation", "pvalue"], kind="stable", ignore_index=True),
        programmes=by_programme.rename(columns={"feature": "programme"}) if weights.shape[1] else None,
        points=_joined(points),
    )


def _strengths(results: dict[str, Drug], genes: pd.DataFrame, fdr: float) -> np.ndarray:
    """Return the size of each drug's response at its highest dose, in the genes that follow any drug."""
    if not results:
        return np.zeros(0)
    change, error = (
        np.log(2) * np.array([getattr(x.genes, name)[:, x.doses["dose"].argmax()] for x in results.values()])
        for name in ("effect", "standard_error")
    )
    common = (genes["qvalue"] <= fdr).to_numpy().reshape(change.shape).any(axis=0)
    common &= np.isfinite(change + error).all(axis=0)
    found = root_mean_square(change[:, common], np.square(error[:, common])) / np.log(2)
    return np.where(common.any(), found, np.nan)


def _listed(pvalues: np.ndarray, of_drugs: pd.Series) -> np.ndarray:
    """Return the q-values of drugs by genes, over all rows. None is under its drug's."""
    return listed(qvalues(pvalues), pvalues, of_drugs.to_numpy()[:, None]).ravel()


def _add_within(tables: dict[str, pd.DataFrame], study: DoseStudy, drugs: list[str], n_genes: int) -> None:
    """Add the q-values of the trends between cells of one type."""
    pvalues = np.full((len(drugs), n_genes + 1), np.nan)
    for row, drug in zip(pvalues, drugs, strict=True):
        if drug in study.tested:
            trend = study.trend(drug)
            row[:] = *trend.pvalue, trend.any_feature
    tables["together"]["qvalue_within"] = qvalues(pvalues[:, -1])
    tables["genes"]["qvalue_within"] = _listed(pvalues[:, :-1], tables["together"]["qvalue_within"])


def _drug_table(drugs: pd.DataFrame, tested: pd.DataFrame, genes: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Join the layout of every drug with the results of those that were tested."""
    tested = tested.astype({"perturbation": object, "status": object}).set_index("perturbation")
    table = drugs.drop(columns="status").join(tested.drop(columns=["feature", "dose_unit", "status"]))
    n_genes = (genes["qvalue"] <= fdr).groupby(genes["perturbation"].astype(object)).sum()
    table["n_genes"] = n_genes.astype("Int64")
    table["status"] = drugs["status"].where(drugs["status"] != OK, tested["status"])
    return table.sort_values("pvalue", kind="stable").reset_index()


def _with_frame(adata: AnnData, model: DesignOrModel, engine: Engine, given: Programmes | bool) -> Programmes:
    """Return the given programmes or the model's if they have a frame, and otherwise those of the cells."""
    if given is True and is_model(model) and model.frame is not None:
        given = find_programmes(adata, model, key_added=None)
    tested = engine.tested.any()
    if isinstance(given, Programmes) and given.frame is not None and (given.frame.programmes or tested):
        return given
    if engine.screen.replicates is not None and tested:
        return find_programmes(adata, engine, key_added=None)
    return _of_drugs(adata, engine)


def _of_drugs(adata: AnnData, engine: Engine) -> Programmes:
    """With one well a dose, the upper half of a drug's doses are pooled, and stand as its replicates."""
    screen = engine.screen
    design = Design(**screen.design.keywords)
    doses = design.doses(screen.targets)
    upper = doses["drug"][doses["dose"] >= doses.groupby("drug")["dose"].transform("median")]
    labels = pd.Series(screen.labels, adata.obs_names, object)
    labels = labels.where(labels.isin(design.control), labels.map(upper))
    labels = labels.where(np.isin(np.arange(adata.n_obs), screen.rows))
    cells = AnnData(count_matrix(adata, design.layer), adata.obs.copy(), adata.var)
    cells.obs[design.perturbation_key] = labels
    present = [name for name in design.control if name in screen.labels.categories]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Confounded design")  # the table of drugs says so
        pooled = replace(design, dose_key=None, layer=None, control=present)
        return find_programmes(cells, pooled, key_added=None)


def _table(
    results: dict[str, Drug], part: str, features: pd.Index | None, drugs: pd.DataFrame
) -> pd.DataFrame:
    """Return a row for each drug and feature. With no ``features``, the feature is the drug."""
    tables = [getattr(result, part).table for result in results.values()]
    table = pd.concat(tables or [pd.DataFrame(columns=["pvalue", *CURVE_COLUMNS], dtype=float)])
    table["qvalue"] = qvalues(table["pvalue"])
    drug = pd.Categorical(list(results)).repeat(1 if features is None else len(features))
    feature = drug if features is None else pd.Categorical(features)[table.index.to_numpy(int)]
    table = table[["pvalue", "qvalue", *CURVE_COLUMNS]].reset_index(drop=True)
    table.insert(0, "perturbation", drug)
    table.insert(1, "feature", feature)
    table["dose_unit"] = pd.Categorical(drugs["dose_unit"].reindex(drug.categories))[drug.codes]
    return table


def _judged(table: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Add the status, and keep the curves only where there is a trend."""
    trend = table["qvalue"] <= fdr
    table.loc[~trend, CURVE_COLUMNS] = np.nan
    codes = trend.to_numpy(int) + table["ec50"].notna().to_numpy(int)
    return table.assign(status=pd.Categorical.from_codes(codes, [NO_TREND, NOT_BRACKETED, BRACKETED]))


def _points(results: dict[str, Drug], part: str, table: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Return a row for each dose of each row of ``table``."""
    n_rows = len(table) // max(len(results), 1)
    parts = []
    for result in results.values():
        found = getattr(result, part)
        columns = {name: np.tile(values, n_rows) for name, values in result.doses.items()}
        columns |= {name: getattr(found, name).ravel() for name in _POINT_COLUMNS[1:4]}
        parts.append(pd.DataFrame(columns))
    points = pd.concat(parts or [pd.DataFrame(columns=_POINT_COLUMNS, dtype=float)], ignore_index=True)
    row = np.repeat(
        np.arange(len(table)), np.repeat([len(x.doses) for x in results.values()], n_rows).astype(int)
    )
    points["fitted"] = points["fitted"].where(table["qvalue"].to_numpy()[row] <= fdr)
    names = table[["perturbation", "feature", "dose_unit"]].iloc[row].reset_index(drop=True)
    names.insert(1, "kind", pd.Categorical([_KINDS[part]]).repeat(len(row)))
    return names.join(points[_POINT_COLUMNS])


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate, and keep the names as categories, since there may be millions of rows."""
    for column in "kind", "feature":
        names = pd.unique(np.concatenate([table[column].cat.categories.astype(object) for table in tables]))
        for table in tables:
            table[column] = table[column].cat.set_categories(names)
    return pd.concat(tables, ignore_index=True)
