"""Which cells responded to their perturbation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Engine, held_out_scores, responder_probabilities
from scident._keys import MIN_TARGET_CELLS
from scident._screen import Screen, combinations

from ._groups import Groups
from ._hits import chosen_hits
from ._inputs import DesignOrModel, engine_of


@dataclass(frozen=True)
class Responders:
    """Who responded. Numbers are NaN for targets that are not hits, which give no response to look for.

    Attributes
    ----------
    cells
        For each cell of ``adata``: its ``score`` along its target's direction, in standard deviations of the
        controls; its ``probability`` of having responded; and whether it is a ``responder``, which is
        a probability over one half.
    guides
        For each ``perturbation`` and ``guide``: ``n_cells``, the ``efficiency``, which is the estimated share
        of cells that responded, and the share that is ``called``: that stands out from the controls by
        itself, at the given false-call rate.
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
    groupby: str | None = None,
    hits: pd.DataFrame | None = None,
    false_call_rate: float = 0.05,
    key_added: str | None = "scident",
) -> Responders:
    """Tell the cells that responded from those that escaped their perturbation.

    Each cell is scored along its target's response as fitted to other cells, so its label cannot flatter it.

    Parameters
    ----------
    adata, model
        The cells, and a :class:`scident.Design` or a model, whose design is used.
    groupby
        An ``obs`` column, such as the cell type or the day. Each group's cells are then scored along that
        group's own response, if the target is a hit there, and the tables have a row for each ``group``.
    hits
        The table of :func:`hits`, with the same ``groupby``, if you have it already.
    false_call_rate
        The share of unperturbed cells that may count as ``called``.
    key_added
        The prefix of the ``obs`` columns to write, which follow pertpy's Mixscape: ``scident_class``
        (``STAT1 KO``, ``STAT1 NP`` or the control label), ``scident_class_global`` and
        ``scident_class_p_ko``. A cell that was not scored has no class. ``None`` writes nothing.
    """
    require_rate(false_call_rate=false_call_rate)
    engine = engine_of(adata, model)
    if groupby is None:
        found = _responders(engine, chosen_hits(adata, engine, hits), false_call_rate)
    else:
        groups = Groups(adata, engine, groupby)
        found = _by_group(groups, chosen_hits(adata, engine, hits, groupby), false_call_rate)
    cells = found.cells.reindex(range(adata.n_obs))
    if key_added is not None:
        _annotate(adata, engine.screen, cells["target"], cells["probability"].to_numpy(), key_added)
    cells = cells[["score", "probability"]].assign(responder=cells["probability"] > 0.5)
    return replace(found, cells=cells.set_axis(adata.obs_names))


def _by_group(groups: Groups, chosen: pd.Index, false_call_rate: float) -> Responders:
    found = {
        name: _responders(engine, pd.Index([x for x, group in chosen if group == name]), false_call_rate)
        for name, engine in groups.engines.items()
    }
    guides = pd.concat({name: part.guides for name, part in found.items()}, names=["group"])
    guides = guides.reset_index("group").sort_values(["perturbation", "guide"], kind="stable")
    guides.insert(2, "group", guides.pop("group"))
    return Responders(
        cells=pd.concat([part.cells for part in found.values()]),
        guides=guides.reset_index(drop=True),
        targets=groups.stack({name: part.targets for name, part in found.items()}).assign(
            n_cells=groups.n_cells
        ),
    )


def _responders(engine: Engine, chosen: pd.Index, false_call_rate: float) -> Responders:
    """Score the chosen targets' cells. They are indexed by their positions, and have their ``target``."""
    screen = engine.settled
    usable = np.flatnonzero(screen.targets.isin(chosen) & engine.tested)
    # A cell is scored if it carries one hit, against the reference cells that carry none.
    n_hits = screen.assignment[:, usable].getnnz(axis=1)
    target = np.where(n_hits == 1, screen.assignment[:, usable] @ usable, -1).astype(int)
    control = screen.reference & (n_hits == 0)
    scored, group = np.unique(np.r_[-1, target], return_inverse=True)
    values = pd.DataFrame(np.nan, screen.rows, ["score", "probability", "efficiency", "called"])
    false_calls = pd.Series(np.nan, range(len(screen.targets)))
    guide = _own_guide(screen, target)
    if len(scored) > 1 and control.sum() >= MIN_TARGET_CELLS:
        raw, controls = held_out_scores(screen, group[1:] - 1, control)
        # Half of the controls set the scale and the threshold, and the other half check them.
        setting = controls[::2]
        rank = int(np.ceil((len(setting) + 1) * (1 - false_call_rate)))
        threshold = np.vstack([np.sort(setting, axis=0), np.full(setting.shape[1], np.inf)])[rank - 1]
        false_calls[scored[1:]] = (controls[1::2] > threshold).mean(axis=0)
        cells = ~np.isnan(raw)
        column = group[1:][cells] - 1
        score = (raw[cells] - setting.mean(axis=0)[column]) / (setting.std(axis=0) + 1e-12)[column]
        mixture = responder_probabilities(score, column, combinations(len(score), column, guide[cells]))
        values[cells] = np.column_stack([score, *mixture, raw[cells] > threshold[column]])

    shares = values[["efficiency", "called"]]
    guides = screen.guides.join(shares.groupby(guide).mean())
    means = shares.assign(separation=values["score"] * values["probability"], weight=values["probability"])
    targets = means.groupby(target).mean().reindex(false_calls.index)
    targets["separation"] /= targets.pop("weight")
    targets = targets.assign(false_call_rate=false_calls).set_axis(screen.targets)
    return Responders(
        cells=values[["score", "probability"]].assign(target=screen.targets.to_numpy()[target]),
        guides=guides[~guides.pop("is_control")].reset_index(drop=True),
        targets=engine.table[["n_cells"]].join(targets),
    )


def _own_guide(screen: Screen, target: np.ndarray) -> np.ndarray:
    """Return each cell's guide for this target of its own, or -1."""
    cell, guide = screen.guide_assignment.nonzero()
    own = (screen.targets.get_indexer(screen.guides["perturbation"])[guide] == target[cell]) & (
        target[cell] >= 0
    )
    found = np.full(len(target), -1)
    found[cell[own]] = guide[own]
    return found


def _annotate(
    adata: AnnData, screen: Screen, target: pd.Series, probability: np.ndarray, prefix: str
) -> None:
    labels = pd.Series(screen.labels, dtype=object)
    controls = labels.where(labels.isin(screen.design.control))
    call = pd.Series(np.where(probability > 0.5, "KO", "NP"), dtype=object)
    scored = ~np.isnan(probability)
    columns = {
        f"{prefix}_class": pd.Categorical(controls.mask(scored, target.astype(str) + " " + call)),
        f"{prefix}_class_global": pd.Categorical(controls.mask(scored, call)),
        f"{prefix}_class_p_ko": probability,
    }
    adata.obs = adata.obs.assign(**columns)
