"""Two-dimensional maps of the cells, by their background and by their response."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.manifold import TSNE
from sklearn.neighbors import KNeighborsRegressor

from scident._arguments import require_whole
from scident._keys import BLOCKS, MAPS, map_key, obsm_key

_PERPLEXITY = 30
_STEPS = 400
_NEIGHBOURS = 5
_MIN_CELLS = 10


def maps(adata: AnnData, *, key: str = "scident", max_cells: int = 4000) -> None:
    """Lay the cells out in two dimensions, once by their background and once by their response.

    Cells that are close on a map are alike in that block. Sizes and distances of whole islands mean little.
    The method is t-SNE (van der Maaten and Hinton 2008), started from the principal components.

    Parameters
    ----------
    adata
        The cells, after :func:`embed`.
    key
        The ``key_added`` of :func:`embed`.
    max_cells
        A sample of so many cells is laid out. Each other cell is then put among its five nearest in it.

    Returns
    -------
    Nothing. Sets ``adata.obsm["X_scident_background_map"]`` and ``adata.obsm["X_scident_salient_map"]``, for
    :func:`scident.pl.cells` or ``sc.pl.embedding(adata, "scident_background_map")``.
    ``adata.uns["scident_maps"]["n_sampled"]`` says how many cells were laid out.
    """
    require_whole(_MIN_CELLS, max_cells=max_cells)
    if any(obsm_key(key, block) not in adata.obsm for block in BLOCKS):
        raise ValueError(f"adata.obsm has no {obsm_key(key, BLOCKS[0])!r}. Run scident.tl.embed first.")
    if adata.n_obs < _MIN_CELLS:
        raise ValueError(f"A map needs {_MIN_CELLS} cells, and adata has {adata.n_obs}.")
    # The sample follows the cells' names, so their order has no say.
    sample = np.argsort(pd.util.hash_array(adata.obs_names.to_numpy(object)), kind="stable")[:max_cells]
    found = {
        map_key(key, block): _map(np.asarray(adata.obsm[obsm_key(key, block)]), sample) for block in BLOCKS
    }
    adata.obsm = {**adata.obsm, **found}
    adata.uns = {**adata.uns, MAPS.format(key): {"n_sampled": len(sample)}}


def _map(latent: np.ndarray, sample: np.ndarray) -> np.ndarray:
    # Equal cells would otherwise lie on one point, and a block of one axis has no second component.
    padded = np.c_[latent[sample], np.zeros(len(sample))]
    padded += np.random.default_rng(0).normal(0, 1e-3 * padded.std() + 1e-6, padded.shape)
    layout = TSNE(perplexity=min(_PERPLEXITY, len(sample) / 4), max_iter=_STEPS, angle=0.8, random_state=0)
    places = layout.fit_transform(padded)
    nearest = KNeighborsRegressor(_NEIGHBOURS, weights="distance", algorithm="brute").fit(
        latent[sample], places
    )
    found = nearest.predict(latent).astype(np.float32)
    found[sample] = places
    return found
