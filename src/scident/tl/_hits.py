"""Which perturbations did something."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing, require_rate
from scident._effects import Engine, composition_share
from scident._keys import BOTH, CANNOT_TELL, CONTROL_GUIDE, HIT, MIX, NO_EFFECT, OK, ONLY_MIX, WITHIN_TYPES
from scident._screen import Layout
from scident._selection import Cells
from scident._stats._fdr import qvalues

from ._groups import Groups
from ._inputs import DesignOrModel, engine_of

_CHECKSUM = "scident_cells"


def hits(
    adata: AnnData,
    model: DesignOrModel,
    *,
    groupby: str | None = None,
    fdr: float = 0.05,
    indices: Cells = None,
    control_guides: bool = False,
) -> pd.DataFrame:
    """Find the perturbations that changed expression, in any of the expressed genes.

    Two tests are joined: of the best single genes, and of a shift in all genes together, which finds a broad,
    weak response. A target has to exceed the differences between replicates, if there are any, and those
    between control guides. The test reads the counts, and never a model's weights, which saw the labels.

    The effect is the total one. It includes any change in the *mix* of cell types, such as more monocytes and
    fewer T cells. Further columns tell that apart from a change within the types.

    Parameters
    ----------
    adata
        The cells.
    model
        A :class:`scident.Design`, or a model, whose design is used.
    groupby
        An ``obs`` column, such as the cell type or the day. Each perturbation is then tested in each group,
        against that group's controls. Cells with no group are left out.
    fdr
        The false discovery rate at which a target is a hit.
    indices
        The cells to use, controls included.
    control_guides
        Add a row for each control guide, tested against the others. Their p-values should be uniform.

    Returns
    -------
    One row per perturbation, indexed by label, the most significant first.

    ``effect``, ``effect_low``, ``effect_high``
        The length of the shift, in standard deviations of the controls along it, and its 95% interval.
        The interval reaches 0 exactly if the p-value is over 0.05.
    ``pvalue``, ``qvalue``
        The second is adjusted over the tested targets, by Benjamini and Hochberg's rule.
    ``n_cells``, ``n_matched``
        The target's cells, and those among them that share a batch and covariates with controls.
    ``status``
        ``hit``, ``change of mix`` (too small to show in expression), ``no effect found``, ``few cells``
        (under 10 matched cells or controls), ``few replicates`` (under 2 on a side), ``not estimable`` (no
        matched control, or tied to a covariate or another target) or ``control guide``.
    ``change``
        What changed: cells ``within kinds`` (that is, within cell types), their ``mix``, or ``both``. It is
        ``cannot tell`` where too few of the target's cells have a control of their type.
    ``mix_share``, ``mix_qvalue``, ``qvalue_within``
        The part of the whole shift that the mix explains, from 0 to 1; the test of the mix; and the hit test
        between cells of one type. The q-values are NaN if the cells are of one type. The last is also NaN
        if no target changed the mix, unless the design has a ``cell_type_key``. :func:`abundance` says
        which types grew.
    ``qvalue_two_guides``
        With a ``guide_key``: for the hit holding without any one of its guides, which may have hit something
        else. NaN for a target with one guide.

    With ``groupby``, there is a row for each ``perturbation`` and ``group``, and ``qvalue`` is adjusted over
    them all. These columns are added:

    ``strength``
        The root mean square log2 fold change in this group, of the genes that respond in any. The genes and
        their weights are the same in all groups, so this is the column to compare them by.
    ``pvalue_differs``, ``qvalue_differs``
        The test of whether the perturbation's fold changes differ between the groups, and its adjustment over
        the perturbations. A hit in one group and none in another does not show that they do.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> design = scident.Design(perturbation_key="perturbation", control="control")
    >>> hits(adata, design).loc["P1T1", "status"]
    'hit'
    """
    require_rate(fdr=fdr)
    engine = engine_of(adata, model, indices)
    if groupby is not None:
        if control_guides:
            raise ValueError("Control guides are tested on all cells. Leave out control_guides, or groupby.")
        return _signed(_by_group(Groups(adata, engine, groupby), fdr), engine)
    table = _with_mix(engine, _judged(_tests(engine, fdr), engine.table, fdr), fdr)
    table = table.sort_values(["pvalue", "effect"], ascending=[True, False])
    if not control_guides or not len(guides := engine.control_guides):
        return _signed(table, engine)
    extra = guides[guides.columns.intersection(table.columns)].assign(status=CONTROL_GUIDE)
    names = pd.Index(guide_names(engine.screen, extra.index), name=table.index.name)
    return _signed(pd.concat([table, extra.set_axis(names)]), engine)


def _tests(engine: Engine, fdr: float) -> pd.DataFrame:
    """Return the hit test, and the p-values of the tests that stand beside it, each named for its q-value."""
    table = engine.hits.assign(mix_qvalue=np.nan, qvalue_within=np.nan)
    if engine.composition is not None:
        table["mix_qvalue"] = np.where(engine.tested, engine.composition.any_type, np.nan)
    if (within := engine.beside(fdr)) is not None:
        table["qvalue_within"] = within.hits["pvalue"]
    if engine.design.guide_key is not None:
        table["qvalue_two_guides"] = np.nan if engine.two_guides is None else engine.two_guides.pvalue
    return table


def _judged(tests: pd.DataFrame, targets: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Adjust each kind of p-value over all the rows."""
    beside = tests.filter(like="qvalue")
    table = with_status(tests.drop(columns=beside.columns).join(targets), fdr, HIT, NO_EFFECT)
    table = table.join(beside.apply(qvalues))
    if "qvalue_two_guides" in table:
        table["qvalue_two_guides"] = table["qvalue_two_guides"].clip(lower=table["qvalue"])
    return table


def _with_mix(engine: Engine, table: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Say what changed, given a row for each of the engine's targets."""
    is_hit = table["status"] == HIT
    is_mixed = table["mix_qvalue"] <= fdr
    changes = {
        CANNOT_TELL: is_mixed & table["qvalue_within"].isna(),
        BOTH: is_mixed & (table["qvalue_within"] <= fdr),
        ONLY_MIX: is_mixed,
        WITHIN_TYPES: is_hit,
    }
    change = np.array([*changes, None])[np.select(list(changes.values()), range(len(changes)), -1)]
    share = pd.Series(change, table.index).map({ONLY_MIX: 1.0, WITHIN_TYPES: 0.0}).astype(float)
    share[change == BOTH] = [composition_share(engine, target) for target in table.index[change == BOTH]]
    table = table.assign(status=table["status"].mask(is_mixed & ~is_hit, MIX))
    table.insert(table.columns.get_loc("mix_qvalue"), "change", change)
    table.insert(table.columns.get_loc("mix_qvalue"), "mix_share", share)
    return table


def _by_group(groups: Groups, fdr: float) -> pd.DataFrame:
    engines = groups.engines.items()
    tests = groups.stack({name: _tests(engine, fdr) for name, engine in engines})
    table = _judged(tests, groups.targets(), fdr)
    rows = {name: table.xs(name, level="group").loc[engine.table.index] for name, engine in engines}
    described = groups.stack({name: _with_mix(engine, rows[name], fdr) for name, engine in engines})
    compared = list(groups.differences())
    pvalues = np.array([target.pvalue for target in compared])
    table = (
        described.fillna(table)
        .astype({"n_cells": int, "n_matched": int})
        .assign(
            strength=np.concatenate([target.strength for target in compared]) / np.log(2),
            pvalue_differs=np.repeat(pvalues, len(groups.names)),
            qvalue_differs=np.repeat(qvalues(pvalues), len(groups.names)),
        )
    )
    best = table["pvalue"].groupby("perturbation", sort=False).transform("min")
    return table.iloc[np.argsort(best.to_numpy(), kind="stable")]


def _signed(table: pd.DataFrame, engine: Engine) -> pd.DataFrame:
    table.attrs[_CHECKSUM] = engine.screen.checksum
    return table


def guide_names(layout: Layout, rows: pd.Index) -> list[str]:
    """Name some guides. One may bear the name of a target, or of another label's guide."""
    guides = layout.guides.iloc[rows]
    ambiguous = guides["guide"].isin(layout.targets) | guides["guide"].duplicated(keep=False)
    return guides["guide"].mask(ambiguous, guides["perturbation"] + ": " + guides["guide"]).tolist()


def with_status(table: pd.DataFrame, fdr: float, found: str, not_found: str) -> pd.DataFrame:
    """Put ``qvalue`` after ``pvalue``, and turn the status of what was tested into a verdict."""
    table = table.copy()
    table.insert(table.columns.get_loc("pvalue") + 1, "qvalue", qvalues(table["pvalue"].to_numpy(float)))
    verdict = np.where(table["qvalue"] <= fdr, found, not_found)
    return table.assign(status=table["status"].mask(table["status"] == OK, verdict))


def chosen_hits(
    adata: AnnData, engine: Engine, table: pd.DataFrame | None, groupby: str | None = None
) -> pd.Index:
    """Return the index of the hits in a table of :func:`hits`, which is computed if it is ``None``."""
    table = hits(adata, engine, groupby=groupby) if table is None else table
    if not isinstance(table, pd.DataFrame) or "status" not in table:
        raise ValueError("hits has no status column. Pass the table of scident.tl.hits, or leave it out.")
    if (table.index.nlevels > 1) != (groupby is not None):
        raise ValueError(f"hits is not the table of tl.hits with groupby={groupby!r}. Leave hits out.")
    n_cells = engine.table["n_cells"] if groupby is None else Groups(adata, engine, groupby).n_cells
    table = table[table["status"] != CONTROL_GUIDE].rename(index=str)
    if len(unknown := table.index.difference(n_cells.index)):
        raise ValueError(
            f"hits names {listing(unknown)}, which adata lacks. Its index must hold the labels of these "
            "cells: run tl.hits again, or leave hits out."
        )
    if "n_cells" in table and len(changed := table.index[table["n_cells"] != n_cells[table.index]]):
        raise ValueError(
            f"hits was computed on other cells: the numbers of {listing(changed)} differ. Run tl.hits "
            "again, or leave hits out."
        )
    if table.attrs.get(_CHECKSUM, engine.screen.checksum) != engine.screen.checksum:
        raise ValueError("hits was computed on other counts or labels. Run tl.hits again, or leave hits out.")
    return table.index[table["status"] == HIT]
