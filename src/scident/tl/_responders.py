"""Which cells responded to their perturbation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_fraction, require_positive
from scident._effects import held_out_scores, responder_probabilities
from scident._keys import OK
from scident._screen import Screen

from ._hits import chosen_hits
from ._inputs import DesignOrModel, screen_of


@dataclass(frozen=True)
class Responders:
    """Who responded. Numbers are NaN for targets that are not hits, which give no response to look for.

    Attributes
    ----------
    cells
        For each cell of ``adata``: its ``score`` along its target's direction, in standard deviations of the
        controls; its ``probability`` of having responded; and whether it is called a ``responder``.
    guides
        For each ``perturbation`` and ``guide``: ``n_cells``, the ``efficiency``, which is the estimated share
        of cells that responded, and the share that is ``called``.
    targets
        By label: the same, the responders' ``separation`` from the controls, and the ``false_call_rate``
        among controls that neither the direction nor the threshold saw. Below a separation of 1.5, a weak
        response of all cells looks like a strong one of a few, and efficiencies only rank the guides.
    """

    cells: pd.DataFrame
    guides: pd.DataFrame
    targets: pd.DataFrame


def responders(
    adata: AnnData,
    model: DesignOrModel,
    *,
    hits: pd.DataFrame | None = None,
    false_call_rate: float = 0.05,
    key_added: str | None = "scident",
) -> Responders:
    """Tell the cells that responded from those that escaped their perturbation.

    Each cell is scored along its target's shift as fitted to other cells, so its own label cannot flatter it.

    Parameters
    ----------
    adata
        The cells.
    model
        A :class:`scident.Design`, or a model, whose design is used.
    hits
        The table of :func:`hits`, if you have it already.
    false_call_rate
        The share of unperturbed cells that may be called responders.
    key_added
        The prefix of the ``obs`` columns to write, which follow pertpy's Mixscape: ``scident_class``
        (``STAT1 KO``, ``STAT1 NP`` or the control label), ``scident_class_global`` and
        ``scident_class_p_ko``. ``None`` writes nothing.
    """
    require_positive(false_call_rate=false_call_rate)
    require_fraction(false_call_rate=false_call_rate)
    screen = screen_of(adata, model)
    usable = screen.targets.isin(chosen_hits(adata, screen, hits)) & (screen.status(screen.matching) == OK)
    score, probability, efficiency, called = np.full((4, len(screen.rows)), np.nan)
    false_calls = np.full(len(usable), np.nan)
    if usable.any():
        raw, controls = held_out_scores(screen, np.flatnonzero(usable))
        # Half of the controls set the scale and the threshold, and the other half check them.
        setting, checking = controls[::2], controls[1::2]
        rank = int(np.ceil((len(setting) + 1) * (1 - false_call_rate)))
        threshold = np.vstack([np.sort(setting, axis=0), np.full(usable.sum(), np.inf)])[rank - 1]
        false_calls[usable] = (checking > threshold).mean(axis=0)
        cells = ~np.isnan(raw)
        column = (np.cumsum(usable) - 1)[screen.target[cells]]
        called[cells] = raw[cells] > threshold[column]
        score[cells] = (raw[cells] - setting.mean(axis=0)[column]) / (setting.std(axis=0) + 1e-12)[column]
        probability[cells], efficiency[cells] = responder_probabilities(
            score[cells], column, screen.guide[cells]
        )

    values = pd.DataFrame({"efficiency": efficiency, "called": called})
    guides = screen.guides.join(values.groupby(screen.guide).mean())
    targets = values.assign(separation=score * probability, weight=probability).groupby(screen.target).mean()
    targets = targets.drop(index=-1).set_axis(screen.targets)
    targets["separation"] /= targets.pop("weight")
    table = pd.DataFrame({"score": score, "probability": probability}, screen.rows).reindex(
        range(adata.n_obs)
    )
    table["responder"] = np.isin(table.index, screen.rows[called == 1])
    table = table.set_axis(adata.obs_names)
    if key_added is not None:
        _annotate(adata, screen, table, key_added)
    return Responders(
        cells=table,
        guides=guides[guides["perturbation"].isin(screen.targets)].reset_index(drop=True),
        targets=screen.target_table()["n_cells"].to_frame().join(targets).assign(false_call_rate=false_calls),
    )


def _annotate(adata: AnnData, screen: Screen, cells: pd.DataFrame, prefix: str) -> None:
    labels = pd.Series(screen.labels, dtype=object)
    perturbed = labels.notna() & ~labels.isin(screen.design.control)
    call = np.where(cells["responder"], "KO", "NP")
    columns = {
        f"{prefix}_class": pd.Categorical(labels.mask(perturbed, labels.astype(str) + " " + call)),
        f"{prefix}_class_global": pd.Categorical(labels.mask(perturbed, call)),
        f"{prefix}_class_p_ko": cells["probability"].to_numpy(),
    }
    adata.obs = adata.obs.assign(**columns)
