"""Which perturbations did something."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from scident._arguments import listing, require_fraction, require_positive
from scident._effects import DistanceTest
from scident._keys import CONTROL_GUIDE, HIT, NO_EFFECT, OK
from scident._screen import Screen
from scident._selection import Cells

from ._inputs import DesignOrModel, screen_of


def hits(
    adata: AnnData,
    model: DesignOrModel,
    *,
    fdr: float = 0.05,
    indices: Cells = None,
    control_guides: bool = False,
) -> pd.DataFrame:
    """Test each perturbation for a shift in expression from the controls of its own lanes.

    The test reads the counts, and never a model's weights, which have seen the labels. With three control
    guides or more, a target has to beat the differences between those as well.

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
        The length of the shift, in standard deviations of the screen's cells, and its 95% interval.
    ``pvalue``, ``qvalue``
        The second is adjusted over the tested targets, by Benjamini and Hochberg's rule.
    ``n_cells``, ``n_matched``
        The target's cells, and those among them that have controls in their lane.
    ``status``
        ``hit``, ``no effect found``, ``few cells`` (under 10 matched cells or controls), ``not estimable``
        (no matched control) or ``control guide``.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> design = scident.Design(perturbation_key="perturbation", control="control")
    >>> hits(adata, design).loc["P1T1", "status"]
    'hit'
    """
    require_positive(fdr=fdr)
    require_fraction(fdr=fdr)
    screen = screen_of(adata, model, indices)
    test = DistanceTest(screen)
    table = with_status(test.targets().set_axis(screen.targets), screen.status(screen.matching), fdr, HIT)
    table.insert(5, "n_cells", screen.target_table()["n_cells"])
    table.insert(6, "n_matched", screen.matching.n_cells)
    table = table.sort_values(["pvalue", "effect"], ascending=[True, False])
    if not control_guides or not len(test.guides):
        return table
    guides = screen.guides.iloc[test.guides]
    # A guide may bear the name of a target, or of another label's guide.
    names = guides["guide"].mask(
        guides["guide"].isin(screen.targets) | guides["guide"].duplicated(keep=False),
        guides["perturbation"] + ": " + guides["guide"],
    )
    extra = test.control_guides().assign(
        n_cells=guides["n_cells"].to_numpy(), n_matched=test.guide_matching.n_cells, status=CONTROL_GUIDE
    )
    return pd.concat([table, extra.set_axis(pd.Index(names, name=table.index.name))])


def with_status(table: pd.DataFrame, status: np.ndarray, fdr: float, found: str) -> pd.DataFrame:
    """Add ``qvalue`` and ``status`` to a table of tests."""
    qvalue, tested = np.full(len(table), np.nan), status == OK
    qvalue[tested] = stats.false_discovery_control(table["pvalue"].to_numpy()[tested])
    return table.assign(
        qvalue=qvalue, status=np.where(tested, np.where(qvalue <= fdr, found, NO_EFFECT), status)
    )


def chosen_hits(adata: AnnData, screen: Screen, table: pd.DataFrame | None) -> pd.Index:
    """Return the labels of the hits in a table of :func:`hits`, which is computed if it is ``None``."""
    table = hits(adata, screen) if table is None else table
    if not isinstance(table, pd.DataFrame) or "status" not in table:
        raise ValueError("hits has no status column. Pass the table of scident.tl.hits, or leave it out.")
    table = table[table["status"] != CONTROL_GUIDE].rename(index=str)
    if len(unknown := table.index.difference(screen.targets)):
        raise ValueError(
            f"hits names {listing(unknown)}, which adata lacks. Its index must hold the labels of these "
            "cells: run tl.hits again, or leave hits out."
        )
    if "n_cells" in table:
        now = screen.target_table()["n_cells"][table.index]
        if len(changed := table.index[table["n_cells"] != now]):
            raise ValueError(
                f"hits was computed on other cells: the numbers of {listing(changed)} differ. Run tl.hits "
                "again, or leave hits out."
            )
    return table.index[table["status"] == HIT]
