"""Guide calls that another tool made."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import closest, listing
from scident._labels import clean_labels, guides_in, has_unnamed_guides

from ._guide_library import by_guide, guide_names


def given_calls(adata: AnnData, key: str) -> tuple[sparse.csr_matrix, pd.Index, np.ndarray]:
    """Return boolean cells by guides, the guides' names, and the cells with several unnamed guides."""
    names = guide_names(adata)
    if key in adata.obsm:
        values = adata.obsm[key]
        if isinstance(values, pd.DataFrame):
            names = pd.Index(values.columns.map(str), dtype=object, name="guide") if names is None else names
            values = values[names] if names.isin(values.columns).all() else values
        called = by_guide(values, names, f"adata.obsm[{key!r}]")
        if (called.data != 1).any():
            raise ValueError(
                f"calls={key!r} must hold True and False. To call guides from UMIs, leave it out."
            )
        return called.astype(bool), names, np.zeros(adata.n_obs, bool)
    if key not in adata.obs:
        known = closest(key, [*adata.obsm, *adata.obs])
        raise ValueError(f"calls={key!r} is in neither adata.obsm nor adata.obs. The closest are: {known}.")
    return _from_labels(clean_labels(adata.obs[key]), names, key)


def _from_labels(
    labels: pd.Categorical, names: pd.Index | None, key: str
) -> tuple[sparse.csr_matrix, pd.Index, np.ndarray]:
    parts = [guides_in(label, () if names is None else names) for label in labels.categories]
    listed = pd.Index([guide for guides in parts for guide in guides], dtype=object)
    names = listed.unique().sort_values().rename("guide") if names is None else names
    if len(unknown := listed.difference(names)):
        raise ValueError(
            f"calls={key!r} names guides that the library lacks: {listing(unknown, 3)}. "
            f"The closest to {unknown[0]!r} are: {closest(unknown[0], names, 3)}. Use the library's names."
        )
    offsets = np.cumsum([0, *map(len, parts), 0])  # the last row is for cells with no label
    table = sparse.csr_matrix(
        (np.ones(len(listed), bool), names.get_indexer(listed), offsets), (len(parts) + 1, len(names))
    )
    several = labels.isin(list(filter(has_unnamed_guides, labels.categories)))
    return table[labels.codes.astype(int)].sorted_indices(), names, several
