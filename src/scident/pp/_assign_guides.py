"""From guide UMIs, or another tool's calls, to a label for each cell."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import listing, require_choice
from scident._counts import count_matrix
from scident._keys import DOUBLET, EXCLUDED, HASHTAG_KEY, UNASSIGNED
from scident._labels import Labels, as_list, clean_labels, complete_labels, uncalled_cause
from scident._notes import add_notes

from ._cell_quality import CAUSES, measure_cells, poor_cells
from ._false_controls import without_false_controls
from ._given_calls import given_calls
from ._guide_library import CONTROL, GUIDE_COUNTS, guide_counts, guide_names, guide_targets
from ._guide_mixture import guide_probabilities
from ._multiplicity import (
    failed_lanes,
    find_constructs,
    infer_moi,
    lanes_with_lost_guides,
    may_be_high_moi,
    resolve_lone_guides,
)

GUIDE_PROBABILITIES = "guide_probabilities"

_NO_GUIDE = "no guide"
_MULTIPLET = "multiplet"
_IGNORED = "ignored guide"
_INCOMPLETE = "half a construct"
_FAILED_LANE = "failed lane"
_NO_SAMPLE = {uncalled_cause(word, HASHTAG_KEY): word for word in (DOUBLET, UNASSIGNED)}
_CAUSES = (*_NO_SAMPLE, *CAUSES, _FAILED_LANE, _NO_GUIDE, _MULTIPLET, _INCOMPLETE, _IGNORED)


@dataclass(frozen=True, repr=False)
class GuideAssignment:
    """What :func:`assign_guides` found. :func:`scident.pl.guide_assignment` draws it.

    Attributes
    ----------
    moi
        The multiplicity of infection, ``"low"`` or ``"high"``. Pass it on to :class:`scident.Design`.
    guides
        For each guide: its ``target``, the cells in which it is called (``n_called``), those of them that
        are kept (``n_cells``), and, if there are UMIs, their mean in these cells (``mean_umis``) and in all
        others (``ambient_umis``).
    excluded
        The number of cells left out, with a row for each cause and a column for each lane.
    constructs
        The pairs of guides that count as one vector: ``first``, ``second`` and ``n_cells``.
    umis
        How many non-zero counts are ``called`` and ``ambient``, by the lower end of a range of UMIs.
        It is empty if there are no UMIs.
    is_fitted
        Whether scident's mixture model made the calls, and not another program.
    """

    moi: Literal["low", "high"]
    guides: pd.DataFrame
    excluded: pd.DataFrame
    constructs: pd.DataFrame
    umis: pd.DataFrame
    is_fitted: bool = True

    def __repr__(self) -> str:
        left_out = self.excluded.to_numpy().sum()
        return f"GuideAssignment({len(self.guides):,} guides, {self.moi} MOI, {left_out:,} cells left out)"


def assign_guides(
    adata: AnnData,
    *,
    calls: str | None = None,
    control: Labels | None = None,
    batch_key: str | None = None,
    moi: Literal["low", "high"] | None = None,
    qc: bool = True,
    layer: str | None = None,
) -> GuideAssignment:
    """Decide which guides each cell carries, and label the cell with their targets.

    Most cells have a few UMIs of guides that they never got. A mixture model tells these ambient counts, and
    debris of other cells, from the counts of a guide that the cell carries. A guide is called if the
    probability that the cell carries it is over one half. :doc:`/guide-calling` says which cells are kept,
    and :doc:`/methods/guide-calling` gives the model.

    Parameters
    ----------
    adata
        Cells by genes. The guide UMIs are in ``obsm["guide_counts"]`` with ``uns["guide_names"]``, or are the
        features of the type ``CRISPR Guide Capture``. The targets are in ``uns["guide_targets"]``, or are
        read from names such as ``STAT1g2``.
    calls
        Take another tool's calls: a boolean ``obsm`` entry of cells by guides, or an ``obs`` column of guide
        names, several joined by ``|`` or ``+``.
    control
        Targets that are controls besides those with a usual name, or patterns such as ``"safe_*"``. Naming a
        guide names its target.
    batch_key
        The ``obs`` column with the lane.
    moi
        The multiplicity of infection. At ``"low"``, a cell needs exactly one guide or dual-guide construct.
        At ``"high"`` it may have any number, and with no targeting guide it is a control, unless its guides
        seem to have been missed. By default it is high if more cells have several guides than have one.
    qc
        Leave out cells with low depth, few genes or a high mitochondrial share for their lane.
    layer
        The layer with raw counts; ``X`` if ``None``.

    Returns
    -------
    A summary. No cell is removed, and these are set:

    ``obs["guide"]``, ``obs["perturbation"]``
        The guides, joined by ``|``, and their targets, joined by ``+``, or ``"control"``. Both are NaN for a
        cell that is left out. A column that they would replace is kept, as ``guide_original`` for example.
    ``obs["scident_excluded"]``
        Why a cell is left out, or NaN.
    ``obsm["guide_probabilities"]``
        Sparse cells by guides, with the probabilities from 0.01 up. Not with ``calls``.
    ``uns["scident_notes"]``
        Gains a sentence for each thing that was inferred.
    """
    require_choice("moi", moi, (None, "low", "high"))
    has_no_rna = isinstance(adata, AnnData) and layer is None and (adata.X is None or not adata.n_vars)
    counts = None if has_no_rna else count_matrix(adata, layer)
    lanes = _read_lanes(adata, batch_key)
    notes: list[str] = []
    umis = guide_counts(adata, counts)
    if calls is not None:
        called, names, unnamed = given_calls(adata, calls)
        notes.append(f"Guide calls were taken from {calls!r}.")
    elif umis is None:
        raise ValueError(
            f"There are no guide UMIs: neither adata.obsm[{GUIDE_COUNTS!r}] nor features of the type "
            "'CRISPR Guide Capture'. Read the counts with their guides, or give the calls of another tool."
        )
    else:
        names = guide_names(adata)
        unnamed = np.zeros(adata.n_obs, bool)
    named = list(map(str, as_list(control)))
    targets = guide_targets(adata, names, named, notes)
    measures = measure_cells(adata, counts) if qc or calls is None else None
    probabilities = None
    if calls is None:
        depth = np.ones(adata.n_obs) if measures is None else measures["depth"].to_numpy()
        probabilities = guide_probabilities(umis, lanes.codes, depth)
        called = probabilities > 0.5
        notes.append("Guides were called from their UMIs, by a mixture of background and expressed counts.")
    if not called.nnz:
        raise ValueError("No cell has a guide call. Check that the guides belong to these cells.")

    if counts is not None:
        targets = without_false_controls(adata, counts, called, targets, named, notes)
    used = called if targets.notna().all() else called.multiply(targets.notna().to_numpy()).tocsr()
    used.eliminate_zeros()
    used.sort_indices()
    constructs, has_construct = find_constructs(used, lanes.codes)
    n_vectors = np.where(unnamed, 2, used.getnnz(axis=1) - has_construct)
    n_guides = np.where(unnamed, 2, called.getnnz(axis=1))
    is_failed = failed_lanes(n_guides, lanes.codes)
    if moi is None:
        judged = n_vectors[~is_failed[lanes.codes]]
        moi = infer_moi(judged)
        notes.append(_moi_note(moi, judged))
    if is_failed.any():
        notes.append(_failed_lane_note(moi, lanes, n_guides, is_failed))
    if moi == "low":
        used, is_half = resolve_lone_guides(used, constructs, targets)
        uncertain = {
            _NO_GUIDE: n_guides == 0,
            _INCOMPLETE: is_half,
            _IGNORED: n_vectors == 0,
            _MULTIPLET: (n_vectors > 1) & (unnamed | (_n_targets(used, targets) > 1)),
        }
    else:
        has_lost = lanes_with_lost_guides(n_guides, lanes.codes) & ~is_failed
        if has_lost.any():
            notes.append(
                f"In the lanes {listing(lanes.categories[has_lost], 3)}, far more cells have no guide than "
                "infection explains. Their guides may have been missed, so they are left out."
            )
        uncertain = {
            _FAILED_LANE: is_failed[lanes.codes],
            _NO_GUIDE: (n_guides == 0) & has_lost[lanes.codes],
            _MULTIPLET: unnamed,
        }
    if len(constructs):
        notes.append(_construct_note(moi, len(constructs), has_construct))

    of_targets, target_names = _by_target(used, targets)
    causes: dict[str, np.ndarray] = {}
    if qc and measures is None:
        notes.append("The quality of cells was not checked, because there are no raw RNA counts.")
    elif qc:
        causes = poor_cells(adata, measures, lanes, of_targets, target_names, notes)
    causes |= uncertain
    if HASHTAG_KEY in adata.obs:
        hashtags = clean_labels(adata.obs[HASHTAG_KEY])
        causes = {cause: hashtags.isin([word]) for cause, word in _NO_SAMPLE.items()} | causes
    codes = np.select(list(causes.values()), [_CAUSES.index(cause) for cause in causes], -1)
    kept = codes < 0

    columns = {
        "guide": _joined(used, names, "|", None, kept),
        "perturbation": _joined(of_targets, target_names, "+", CONTROL, kept),
        EXCLUDED: pd.Categorical.from_codes(codes, _CAUSES).remove_unused_categories(),
    }
    _write(adata, columns, probabilities, notes)
    umis = umis if umis is not None and umis.shape == called.shape else None
    return GuideAssignment(
        moi,
        _guide_table(targets, called, kept, umis),
        _count_by_lane(columns[EXCLUDED], lanes),
        constructs.assign(first=names[constructs["first"]], second=names[constructs["second"]]),
        _umi_histogram(called, umis),
        is_fitted=calls is None,
    )


def _read_lanes(adata: AnnData, batch_key: str | None) -> pd.Categorical:
    if batch_key is None:
        return pd.Categorical.from_codes(np.zeros(adata.n_obs, int), ["all"])
    return complete_labels(adata, "batch_key", batch_key)


def _moi_note(moi: str, n_vectors: np.ndarray) -> str:
    consequence = {
        "low": "Only cells with one target are kept.",
        "high": "Each target is compared with all cells that lack it.",
    }
    note = (
        f"The multiplicity of infection is taken to be {moi}: {np.mean(n_vectors == 1):.0%} of cells have "
        f"one guide or construct, {np.mean(n_vectors > 1):.0%} several and "
        f"{np.mean(n_vectors == 0):.0%} none. {consequence[moi]}"
    )
    if moi == "low" and may_be_high_moi(n_vectors):
        note += (
            " Poor guide capture gives such numbers, and so does a part of a high-MOI library. If the cells "
            "with no call truly lack these guides, --moi high keeps them all."
        )
    return note


def _failed_lane_note(moi: str, lanes: pd.Categorical, n_guides: np.ndarray, is_failed: np.ndarray) -> str:
    consequence = {
        "low": "Their cells with a call are kept.",
        "high": "They are left out, since their cells may carry guides that were missed. If they differ "
        "by design, analyse them in a run of their own.",
    }
    in_failed = is_failed[lanes.codes]
    return (
        f"Guide capture seems to have failed in the lanes {listing(lanes.categories[is_failed], 3)}: "
        f"they have {n_guides[in_failed].mean():.2f} calls for each cell, against "
        f"{n_guides[~in_failed].mean():.2f} in the others. {consequence[moi]}"
    )


def _construct_note(moi: str, n_constructs: int, has_construct: np.ndarray) -> str:
    note = (
        f"The library has dual-guide vectors: {n_constructs:,} pairs of guides recur far beyond chance, in "
        f"{has_construct.sum():,} cells. Each counts as one construct."
    )
    if moi == "low":
        note += " A cell with half of one is kept only if the missing guide must have the same target."
    return note


def _by_target(called: sparse.csr_matrix, targets: pd.Series) -> tuple[sparse.csr_matrix, pd.Index]:
    """Return cells by targets, without the control, and the targets' names."""
    codes, names = pd.factorize(targets.mask(targets == CONTROL), sort=True)
    guides = np.flatnonzero(codes >= 0)
    owner = sparse.csr_matrix((np.ones(len(guides), bool), (guides, codes[guides])), (len(codes), len(names)))
    return called @ owner, names


def _n_targets(called: sparse.csr_matrix, targets: pd.Series) -> np.ndarray:
    """Count each cell's targets, with all control guides as one."""
    return _by_target(called, targets)[0].getnnz(axis=1) + (called @ (targets == CONTROL).to_numpy() > 0)


def _joined(
    members: sparse.csr_matrix, names: Iterable[str], separator: str, empty: str | None, kept: np.ndarray
) -> pd.Categorical:
    """Label each kept row by the sorted names of its columns."""
    names = np.asarray(names, object)
    labels = [
        (separator.join(sorted(names[members.indices[start:stop]])) or empty) if keep else None
        for (start, stop), keep in zip(pairwise(members.indptr), kept, strict=True)
    ]
    return pd.Categorical(pd.Series(labels, dtype=object))


def _write(
    adata: AnnData,
    columns: dict[str, pd.Categorical],
    probabilities: sparse.csr_matrix | None,
    notes: list[str],
) -> None:
    obs = adata.obs.copy()
    for key in ("guide", "perturbation"):
        if key in obs and not np.array_equal(clean_labels(obs[key]).astype(str), columns[key].astype(str)):
            spare = f"{key}_original"
            while spare in obs:
                spare += "_"
            obs[spare] = obs[key]
            notes.append(f"The earlier column {key!r} is kept as {spare!r}.")
    adata.obs = obs.assign(**columns)
    if probabilities is not None:
        adata.obsm[GUIDE_PROBABILITIES] = probabilities
    elif GUIDE_PROBABILITIES in adata.obsm:
        del adata.obsm[GUIDE_PROBABILITIES]
    add_notes(adata, *notes)


def _count_by_lane(causes: pd.Categorical, lanes: pd.Categorical) -> pd.DataFrame:
    table = np.zeros((len(causes.categories) + 1, len(lanes.categories)), int)
    np.add.at(table, (causes.codes, lanes.codes), 1)
    return pd.DataFrame(table[:-1], causes.categories.rename("cause"), lanes.categories.rename("lane"))


def _guide_table(
    targets: pd.Series, called: sparse.csr_matrix, kept: np.ndarray, umis: sparse.csr_matrix | None
) -> pd.DataFrame:
    table = targets.to_frame().assign(n_called=called.getnnz(axis=0), n_cells=called[kept].getnnz(axis=0))
    if umis is not None:
        carried = np.asarray(umis.multiply(called).sum(axis=0, dtype=float)).ravel()
        ambient = np.asarray(umis.sum(axis=0, dtype=float)).ravel() - carried
        table["mean_umis"] = carried / table["n_called"]
        table["ambient_umis"] = ambient / (len(kept) - table["n_called"])
    return table


def _umi_histogram(called: sparse.csr_matrix, umis: sparse.csr_matrix | None) -> pd.DataFrame:
    if umis is None or not umis.nnz:
        return pd.DataFrame({"called": [], "ambient": []}, dtype=int).rename_axis("umis")
    edges = np.unique(np.rint(2 ** np.arange(0, np.log2(float(umis.data.max())) + 2, 1 / 3))).astype(int)
    n_called = np.histogram(umis.multiply(called).data, edges)[0]
    n_ambient = np.histogram(umis.data, edges)[0] - n_called
    return pd.DataFrame({"called": n_called, "ambient": n_ambient}, pd.Index(edges[:-1], name="umis"))
