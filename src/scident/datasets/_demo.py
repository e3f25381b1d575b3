"""A small screen that needs no download."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_whole

from ._spike_in import spike_in_screen

_N_GENES = 300
_CELL_TYPES = ("A", "B", "C", "D")


def demo_screen(*, n_cells: int = 4000, seed: int = 0) -> AnnData:
    """Simulate a small screen with a known answer, to try the analyses on.

    It has 300 genes, and four cell types with a cell cycle. Eight targets switch four gene programmes:
    ``P1T1`` and ``P1T2`` switch the first, and so on. The other cells have the label ``control``.

    Returns
    -------
    What :func:`spike_in_screen` returns, with ``obs["cell_type"]``.

    Examples
    --------
    >>> demo_screen(n_cells=100).obs["perturbation"].nunique()
    9
    """
    require_whole(20, n_cells=n_cells)
    rng = np.random.default_rng(seed)
    cell_type = rng.integers(len(_CELL_TYPES), size=n_cells)
    phase = rng.uniform(0, 2 * np.pi, n_cells)
    factors = np.c_[np.eye(len(_CELL_TYPES))[cell_type], 0.4 * np.cos(phase), 0.4 * np.sin(phase)]
    rate = np.exp(rng.normal(0, 0.8, _N_GENES) + factors @ rng.normal(0, 0.6, (factors.shape[1], _N_GENES)))
    rate *= rng.lognormal(np.log(1500), 0.3, (n_cells, 1)) / rate.sum(axis=1, keepdims=True)
    cells = AnnData(
        rng.poisson(rng.gamma(10, rate / 10)).astype(np.float32),
        obs=pd.DataFrame(
            {"cell_type": pd.Categorical.from_codes(cell_type, _CELL_TYPES)},
            index=[f"cell{i}" for i in range(n_cells)],
        ),
        var=pd.DataFrame(index=[f"gene{i}" for i in range(_N_GENES)]),
    )
    return spike_in_screen(
        cells, n_programmes=4, targets_per_programme=2, genes_per_programme=25, seed=seed + 1
    )
