"""Whether a perturbation changed the share of each cell type."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Composition, composition
from scident._keys import FEW_CELLS, OK
from scident._labels import as_list, clean_labels
from scident._screen import Layout, dense, membership
from scident._selection import Cells
from scident._stats._fdr import deviate, qvalues
from scident._stats._hypothesis import Alternative, Hypothesis

from ._inputs import DesignOrModel, engine_of, given_design

UP = "up"
DOWN = "down"
NO_CHANGE = "no change found"
SET_BY_DESIGN = "set by design"

_NUMBERS = ["share", "share_control", "log2_fold_change", "standard_error", "pvalue", "qvalue"]
_COLUMNS = ["perturbation", "group", "n_cells", *_NUMBERS, "surely_small", "relative_to", "unit", "status"]
# Samples hold one group each if, but for stray cells, they are this much less mixed than all together.
_NESTED = 0.05


def abundance(
    adata: AnnData,
    model: DesignOrModel,
    *,
    groupby: str | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    fdr: float = 0.05,
    indices: Cells = None,
) -> pd.DataFrame:
    """Find the perturbations that changed the share of a cell type, cluster or other group of cells.

    Shares sum to one, so when one group grows, the shares of all others fall. Each group is therefore
    measured against the groups that kept their ratios to each other, and most groups are taken to have done
    so. Of two groups, only the ratio can be known: one is then ``up`` and the other ``down`` by as much.

    Cells are compared within batches and covariates. The unit is the replicate if the design has any, else
    the guide if there are three control guides, else the cell.

    Parameters
    ----------
    adata, model
        The cells, and a :class:`scident.Design` or a model, whose design is used.
    groupby
        The ``obs`` column with each cell's group. Cells with none are left out. If it is a covariate of the
        design, it is not adjusted for here. By default, the groups are the design's cell types, or
        those found in the controls.
    min_effect, alternative
        As in :func:`genes`.
    fdr
        The false discovery rate, over the whole table, at which a change is called.
    indices
        The cells to use, controls included.

    Returns
    -------
    One row per ``perturbation`` and ``group``, with the most significant perturbation first. It is empty if
    the cells are all of one group.

    ``n_cells``, ``share``, ``share_control``
        The perturbation's cells in the group, their share of all its cells, and the controls' share. Both
        shares give each batch the same weight.
    ``log2_fold_change``, ``standard_error``, ``relative_to``
        The change in the ratio of this group's cells to those of the groups that ``relative_to`` names.
    ``pvalue``, ``qvalue``
        The second is adjusted over all rows, by Benjamini and Hochberg's rule.
    ``surely_small``
        As in :func:`genes`.
    ``unit``, ``status``
        The status is ``up``, ``down``, ``no change found``, a reason of :func:`hits` for not testing, or
        ``set by design``: each batch or replicate holds one group, so the experimenter chose the shares.

    Examples
    --------
    >>> import anndata, scident
    >>> cells = {("control", kind): 200 for kind in "BMT"}
    >>> cells |= {("drug", "B"): 100, ("drug", "M"): 400, ("drug", "T"): 100}
    >>> rows = [row for row, n in cells.items() for _ in range(n)]
    >>> adata = anndata.AnnData(obs=pd.DataFrame(rows, columns=["label", "type"]).rename(index=str))
    >>> design = scident.Design(perturbation_key="label", control="control")
    >>> abundance(adata, design, groupby="type")[["group", "log2_fold_change", "status"]].round(1)
      group  log2_fold_change           status
    0     B               0.0  no change found
    1     M               2.0               up
    2     T               0.0  no change found
    """
    require_rate(fdr=fdr)
    hypothesis = Hypothesis(min_effect, alternative)
    design = given_design(model)
    # Labels alone are enough, if they are all there is.
    engine = engine_of(adata, model, indices) if adata.n_vars or groupby is None else None
    layout = Layout(adata, design, indices) if engine is None else engine.settled
    layout = layout.revised(without=groupby or design.cell_type_key)
    if groupby is None and engine is not None:
        groups = engine.cell_types
        reason = "No distinct cell types were found in the controls. If you have labels, pass groupby."
    else:
        groups = layout.groups(adata, groupby or "")
        reason = f"groupby={groupby!r} has under two values among these cells."
    if len(groups.categories) < 2:
        warnings.warn(f"There are no shares to compare. {reason}", stacklevel=2)
        return pd.DataFrame(columns=_COLUMNS).astype({"n_cells": int} | dict.fromkeys(_NUMBERS, float))

    tests = composition(layout, groups.codes.astype(int))
    if (key := _nested_in(adata, layout, groups)) is not None:
        warnings.warn(
            f"Each value of {key!r} holds cells of one group, so the design set the groups' shares, and they "
            f"are not tested. If {key!r} is a label for the cells, and no batch or sample, leave it out of "
            "the design.",
            stacklevel=2,
        )
        tests = tests._replace(status=np.full(len(layout.targets), SET_BY_DESIGN, object))
    return _table(tests, layout.targets, groups.categories, hypothesis, fdr)


def _nested_in(adata: AnnData, layout: Layout, groups: pd.Categorical) -> str | None:
    """Return the design's column, if any, of which each value holds one group."""
    cells = membership(groups.codes.astype(int), len(groups.categories))
    for key in [*as_list(layout.plan.replicate_key), *layout.factors]:
        samples = clean_labels(adata.obs[key].iloc[layout.rows])
        samples = membership(samples.codes.astype(int), len(samples.categories))
        # The controls decide, since a perturbation may well turn nearly all of its cells into one kind.
        controls = dense(samples.multiply(layout.reference) @ cells.T)
        are_apart = _mixing(controls) < _NESTED * _mixing(controls.sum(axis=0, keepdims=True))
        if are_apart or (samples @ cells.T).getnnz(axis=1).max() == 1:
            return key
    return None


def _mixing(counts: np.ndarray) -> float:
    """Return the chance that two cells of one sample differ in group, given samples by groups."""
    sizes = counts.sum(axis=1)
    differing = (sizes**2 - (counts**2).sum(axis=1)) / np.maximum(sizes - 1, 1)
    return differing.sum() / max(sizes[sizes > 1].sum(), 1)


def _table(
    tests: Composition, targets: pd.Index, groups: pd.Index, hypothesis: Hypothesis, fdr: float
) -> pd.DataFrame:
    n_groups = len(groups)
    status = np.repeat(tests.status, n_groups)
    compared = status == OK
    status[compared & ~tests.informative.ravel()] = FEW_CELLS
    tested = status == OK
    change, variance, pvalue = (
        np.where(tested, x.ravel(), np.nan) for x in (tests.change, tests.variance, tests.pvalue)
    )
    if not hypothesis.is_plain:
        pvalue = hypothesis.pvalues(change, variance, np.sign(change) * deviate(pvalue))
    table = pd.DataFrame(
        {
            "perturbation": targets.repeat(n_groups),
            "group": np.tile(groups, len(targets)),
            "n_cells": tests.n_cells.ravel(),
            "share": np.where(compared, tests.share.ravel(), np.nan),
            "share_control": np.where(compared, tests.share_control.ravel(), np.nan),
            "log2_fold_change": change / np.log(2),
            "standard_error": np.sqrt(variance) / np.log(2),
            "pvalue": pvalue,
            "surely_small": hypothesis.is_small(change, variance),
            "relative_to": pd.Series(_references(tests, groups).ravel()).where(tested),
            "unit": pd.Series(tests.unit, range(len(tested))).where(tested),
        }
    )
    table["qvalue"] = qvalues(table["pvalue"].to_numpy())
    direction = np.where(table["log2_fold_change"] > 0, UP, DOWN)
    table["status"] = np.where(tested, np.where(table["qvalue"] <= fdr, direction, NO_CHANGE), status)
    best = table.groupby("perturbation", sort=False)["pvalue"].transform("min")
    return table.loc[best.sort_values(kind="stable").index, _COLUMNS].reset_index(drop=True)


def _references(tests: Composition, groups: pd.Index) -> np.ndarray:
    """Name, as targets by groups, the groups that each is measured against."""
    occurs = tests.share + tests.share_control > 0
    patterns, pattern = np.unique(
        np.c_[tests.unchanged, occurs & ~tests.unchanged], axis=0, return_inverse=True
    )
    labels = groups.to_numpy()
    names = np.empty((len(patterns), len(labels)), object)
    for row, (unchanged, moved) in enumerate(patterns.reshape(len(patterns), 2, -1)):
        for place, others in enumerate(~np.eye(len(labels), dtype=bool)):
            used = labels[unchanged & others]
            left_out = labels[moved & others]
            if len(used) == 1:
                names[row, place] = f"only {used[0]}"
            else:
                names[row, place] = "all others" + f" but {'; '.join(left_out)}" * bool(len(left_out))
    return names[pattern.ravel()]
