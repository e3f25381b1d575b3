"""Whether a perturbation moved cells along a gradient that the controls have too."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Gradients
from scident._keys import NO_SHIFT, OK, SHIFT
from scident._selection import Cells

from ._hit_rows import with_status
from ._inputs import DesignOrModel, engine_of, given_design

NO_GRADIENT = "no gradient"

_MARKERS = 5
# A marker changes at least this share as clearly as the best one, in either direction.
_MIN_SHARE = 0.25


def shifts(adata: AnnData, model: DesignOrModel, *, fdr: float = 0.05, indices: Cells = None) -> pd.DataFrame:
    """Find the perturbations that moved cells along a gradient, such as the cell cycle or differentiation.

    After a *shift*, the perturbed cells look like control cells from another part of a continuum. The
    gradients are found in the controls, within cell types. A shift must show in the cells' positions, with
    the design's own unit, and in the gradient's genes as a whole. So a response in a few of those genes is no
    shift. For distinct types, use :func:`abundance`.

    Parameters
    ----------
    adata, model, indices
        As in :func:`hits`. Only a model's design is used, since its background is trained to hide shifts.
    fdr
        The false discovery rate at which a shift is called.

    Returns
    -------
    One row per perturbation, indexed by label, the most significant first.

    ``shift``, ``standard_error``
        How far its cells moved on average, in standard deviations of the controls along that direction.
    ``pvalue``, ``qvalue``
        The second is adjusted over the tested targets.
    ``share``
        The part of the target's whole change within cell types that the shift explains. Near 1, its cells
        only moved. What is left is a response that no control cell shows.
    ``toward``, ``away_from``
        The markers of the control cells that its cells became more like, and less like.
    ``n_cells``, ``unit``, ``status``
        The status is ``shift``, ``no shift found``, ``no gradient`` (the controls vary in none, or are under
        200) or a reason of :func:`hits` for not testing. Only a ``shift`` has a size and markers.
    """
    require_rate(fdr=fdr)
    given_design(model).require_counts("tl.shifts")
    engine = engine_of(adata, model, indices)
    gradients = Gradients(engine)
    moves, unit = gradients.moves(adata)
    rows = [(move.size, move.error, move.pvalue, move.share) for move in moves.values()]
    table = pd.DataFrame(rows, [*moves], ["shift", "standard_error", "pvalue", "share"], float)
    table = table.reindex(engine.table.index)
    status = (engine.beside() or engine).table["status"]
    status = status.mask((status == OK) & table["pvalue"].isna(), NO_GRADIENT)
    table = with_status(table.assign(status=status), fdr, SHIFT, NO_SHIFT)
    moved = table.index[table["status"] == SHIFT]
    names = engine.names[gradients.genes]
    for column, sign in ("toward", 1), ("away_from", -1):
        table[column] = pd.Series([_leading(names, sign * moves[x].markers) for x in moved], moved, object)
    return table.assign(
        **table.loc[moved, ["shift", "standard_error", "share"]],
        n_cells=engine.table["n_cells"],
        unit=pd.Series(unit, [*moves], object),
        status=table.pop("status"),
    ).sort_values("pvalue", kind="stable")


def _leading(names: pd.Index, scores: np.ndarray) -> str | None:
    best = np.argsort(-scores, kind="stable")[:_MARKERS]
    return ", ".join(names[best[scores[best] >= _MIN_SHARE * np.abs(scores).max()]]) or None
