"""Which surface proteins each perturbation moved."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._counts import count_matrix, looks_like_counts
from scident._features import ANTIBODY, looks_like_hashtag, of_type
from scident._passes import shared
from scident._rows import Matrix, by_row, read_rows
from scident._screen import Contrasts, Design, Screen
from scident._selection import Cells
from scident._stats._hypothesis import Alternative

from ._genes import genes
from ._groups import Groups
from ._inputs import DesignOrModel, engine_of, given_design

_COUNTS = "protein_counts"
_NAMES = "protein_names"
_DEPTH = "scident_depth"
# Of fewer proteins, which are picked for responding, the median one may well have changed.
_MIN_PANEL = 10


def has_proteins(adata: AnnData) -> bool:
    """Say whether antibodies were measured beside the RNA."""
    antibodies = of_type(adata.var, ANTIBODY)
    if _COUNTS in adata.obsm:
        return not all(map(looks_like_hashtag, _names(adata))) or not len(_names(adata))
    return bool(antibodies.any() and not antibodies.all())


def protein_fault(adata: AnnData, design: Design) -> str | None:
    """Return a sentence on why the antibodies that were measured cannot be tested, if they cannot."""
    if not has_proteins(adata):
        return None
    counts = _panel(adata, design.layer).X
    if not looks_like_counts(counts, allow_fractional=design.allow_fractional_counts):
        return (
            "The antibodies are not tested: their values are not raw counts, and may have been normalised. "
            "To test them, give their UMI counts."
        )
    return None if counts.sum() else "The antibodies are not tested: they have no counts."


def proteins(
    adata: AnnData,
    model: DesignOrModel,
    *,
    reference: Hashable | None = None,
    contrasts: Contrasts | None = None,
    groupby: str | None = None,
    reference_group: Hashable | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    indices: Cells = None,
) -> pd.DataFrame:
    """Find the proteins that each perturbation changed, from antibody counts beside the RNA (CITE-seq).

    The test and its arguments are those of :func:`genes`. Antibodies have so many counts that a change of 2%
    can be significant, so consider ``min_effect``. The counts are in ``obsm["protein_counts"]``, with
    ``uns["protein_names"]``, or among the features of the type ``Antibody Capture``.

    Antibodies are sequenced as a library of their own, so they get their own size factor. In it, no protein
    weighs more than the median one, and proteins that changed in a sample are left out. With under ten
    proteins that is not reliable, and the RNA's size factor is used.

    Returns
    -------
    The table of :func:`genes`, with ``protein`` in place of ``gene``.
    """
    design = given_design(model)
    if not has_proteins(adata):
        raise ValueError(
            f"adata has no antibody counts, in obsm[{_COUNTS!r}] or as features of type {ANTIBODY!r}."
        )
    if (fault := protein_fault(adata, design)) is not None:
        raise ValueError(fault)
    panel = _panel(adata, design.layer)
    own = replace(design, layer=None, size_factor_key=None)
    engine = engine_of(adata, model, indices)
    screen = engine.settled
    if panel.n_vars < _MIN_PANEL:
        size = pd.Series(screen.size.clip(0.01), screen.rows)
        for part in [engine] if groupby is None else Groups(adata, engine, groupby).effects.values():
            for group, shift in zip(part.targets, part.genes.shift if part.rows else (), strict=True):
                size[part.screen.rows[group.cells]] *= np.exp(shift)
        panel.obs[_DEPTH] = size.reindex(range(adata.n_obs)).to_numpy()
        own = replace(own, size_factor_key=_DEPTH)
    engine = engine.like(Screen(panel, own, screen.rows, plan=screen.plan), range(panel.n_vars))
    table = genes(
        panel,
        engine,
        reference=reference,
        contrasts=contrasts,
        groupby=groupby,
        reference_group=reference_group,
        min_effect=min_effect,
        alternative=alternative,
        key_added=None,
    )
    return table.rename(columns={"gene": "protein"})


def _names(adata: AnnData) -> pd.Index:
    return pd.Index(getattr(adata.obsm[_COUNTS], "columns", adata.uns.get(_NAMES, ())))


def _panel(adata: AnnData, layer: str | None) -> AnnData:
    if _COUNTS in adata.obsm:
        counts = adata.obsm[_COUNTS]
        names = _names(adata)
        if len(names) != counts.shape[1]:
            raise ValueError(
                f"adata.uns[{_NAMES!r}] must name the {counts.shape[1]} columns of obsm[{_COUNTS!r}]."
            )
    else:
        columns = np.flatnonzero(of_type(adata.var, ANTIBODY))
        counts = _columns(count_matrix(adata, layer), columns)
        names = adata.var_names[columns]
    var = pd.DataFrame({"feature_types": ANTIBODY}, pd.Index(list(names), dtype=object))
    panel = AnnData(counts.to_numpy() if isinstance(counts, pd.DataFrame) else counts, var=var)
    panel = panel[:, of_type(var, ANTIBODY)].copy()
    panel.obs = adata.obs.copy()
    return panel


@shared
def _columns(matrix: Matrix, columns: np.ndarray) -> sparse.csr_matrix:
    return read_rows(by_row(matrix), np.arange(matrix.shape[0]), columns)
