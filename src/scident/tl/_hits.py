"""Which perturbations did something."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing, require_rate
from scident._effects import Engine, qvalues
from scident._keys import CONTROL_GUIDE, HIT, NO_EFFECT, OK
from scident._screen import Layout
from scident._selection import Cells

from ._inputs import DesignOrModel, engine_of

_CHECKSUM = "scident_cells"


def hits(
    adata: AnnData,
    model: DesignOrModel,
    *,
    fdr: float = 0.05,
    indices: Cells = None,
    control_guides: bool = False,
) -> pd.DataFrame:
    """Find the perturbations that changed expression, in any of the expressed genes.

    Three tests are joined: of a shift in all genes together, of a shift along the axes in which other targets
    differ, and of the best single genes. With three control guides or more, a target has to beat the
    differences between those as well. With replicates, only the genes' tests are used, with the replicate as
    their unit. The test reads the counts, and never a model's weights, which have seen the labels.

    Parameters
    ----------
    adata
        The cells.
    model
        A :class:`scident.Design`, or a model, whose design is used.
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
        Between few replicates that interval is wide, and may reach 0 even for a hit.
    ``pvalue``, ``qvalue``
        The second is adjusted over the tested targets, by Benjamini and Hochberg's rule.
    ``n_cells``, ``n_matched``
        The target's cells, and those among them that share a batch and covariates with controls.
    ``status``
        ``hit``, ``no effect found``, ``few cells`` (under 10 matched cells or controls), ``few replicates``
        (under 2 on a side), ``not estimable`` (no matched control, or tied to a covariate or another target)
        or ``control guide``.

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
    table = with_status(engine.hits.join(engine.table), fdr, HIT, NO_EFFECT)
    table = table.sort_values(["pvalue", "effect"], ascending=[True, False])
    guides = engine.control_guides.testable() if control_guides else None
    if guides is None or not len(guides.table):
        return _signed(table, engine)
    are_checked = (engine.null_groups.table["kind"] == CONTROL_GUIDE).any()
    tests = (engine.null_tests if are_checked else engine.test_nulls(guides))[0]
    extra = tests.join(guides.table[["n_cells", "n_matched"]]).assign(status=CONTROL_GUIDE)
    names = pd.Index(guide_names(engine.screen, extra.index), name=table.index.name)
    return _signed(pd.concat([table, extra.set_axis(names)]), engine)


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


def chosen_hits(adata: AnnData, engine: Engine, table: pd.DataFrame | None) -> pd.Index:
    """Return the labels of the hits in a table of :func:`hits`, which is computed if it is ``None``."""
    table = hits(adata, engine) if table is None else table
    if not isinstance(table, pd.DataFrame) or "status" not in table:
        raise ValueError("hits has no status column. Pass the table of scident.tl.hits, or leave it out.")
    table = table[table["status"] != CONTROL_GUIDE].rename(index=str)
    if len(unknown := table.index.difference(engine.table.index)):
        raise ValueError(
            f"hits names {listing(unknown)}, which adata lacks. Its index must hold the labels of these "
            "cells: run tl.hits again, or leave hits out."
        )
    if "n_cells" in table:
        now = engine.table["n_cells"][table.index]
        if len(changed := table.index[table["n_cells"] != now]):
            raise ValueError(
                f"hits was computed on other cells: the numbers of {listing(changed)} differ. Run tl.hits "
                "again, or leave hits out."
            )
    if table.attrs.get(_CHECKSUM, engine.screen.checksum) != engine.screen.checksum:
        raise ValueError("hits was computed on other counts or labels. Run tl.hits again, or leave hits out.")
    return table.index[table["status"] == HIT]
