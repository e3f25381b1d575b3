"""The genes of salient axes that no frame has programmes for, read from the model's decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from scident._keys import BLOCKS, Block
from scident._screen import Screen

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_SAMPLE_CELLS = 2000


def decoded_axes(model: MOCOcVAE) -> np.ndarray:
    """Return the active axes on which the prior has means or, if it has none, all active axes."""
    axes = model.identifiability().axes
    placed = axes["slope"].notna()
    return np.flatnonzero(axes["active"] & (placed if placed.any() else bool(model.report().n_active_axes)))


def latent(adata: AnnData, model: MOCOcVAE, screen: Screen, block: Block) -> np.ndarray:
    """Return a block of the screen's cells, in the screen's order."""
    return model._reading(adata).means(screen.rows)[BLOCKS.index(block)]


def decoded_slopes(
    adata: AnnData, model: MOCOcVAE, screen: Screen, salient: np.ndarray, used: np.ndarray
) -> np.ndarray:
    """Return what a step does to log2 and to log1p expression, each as genes by the used axes.

    Each axis is taken out of real cells, and the change is regressed on how much was taken out.
    """
    cells = np.flatnonzero(~screen.control)[:_SAMPLE_CELLS]
    decode = model.get_decoder(adata, screen.rows)
    z = model._reading(adata).means(screen.rows[cells])[0]
    s = salient[cells]
    whole = decode(z, s, cells)
    slopes = np.zeros((2, len(model.design.genes), len(used)))
    for column, axis in enumerate(used):
        without = decode(z, s * (np.arange(s.shape[1]) != axis), cells)
        changes = np.log2((whole + 1e-12) / (without + 1e-12)), np.log1p(whole) - np.log1p(without)
        slopes[..., column] = [s[:, axis] @ change / (s[:, axis] @ s[:, axis]) for change in changes]
    return slopes
