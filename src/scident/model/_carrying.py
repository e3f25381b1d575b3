"""Putting a frame's programmes into a network."""

from __future__ import annotations

import numpy as np
import torch
from sklearn.cluster import KMeans

from scident._frame import Frame
from scident._screen import FittedDesign
from scident.module import ContrastiveModule
from scident.nn import Reader

_MAX_STATES = 64
# The genes that are read hold this share of each programme's information.
_READ_SHARE = 0.997
# An axis has a noise of 1. Where counting alone would leave far less, cells really differ in their response,
# and one set of weights does not describe each of them. The encoder takes over between these two precisions.
_TRUSTED = 3.0, 6.0


@torch.no_grad()
def carry(module: ContrastiveModule, design: FittedDesign, frame: Frame, control_share: float) -> np.ndarray:
    """Start a module as the frame's programmes, and return how far each is read by its likelihood.

    ``control_share`` is that of the training cells.
    """
    weights = frame.log2_weights().reindex(design.genes, fill_value=0.0).to_numpy().T * np.log(2)
    rate = module.head.weight[-1].exp().cpu().numpy()
    information = weights**2 * rate / (1 + rate)
    trust = np.interp(information.sum(axis=1), _TRUSTED, (1, 0))
    shares = np.append((1 - control_share) * frame.n_cells / frame.n_cells.sum(), control_share)
    states = _states(np.pad(frame.means, ((0, 1), (0, 0))), shares)
    levels = np.ones(len(module.decoder.level_effects), bool)
    parts = _best_genes(information) if trust.any() else np.zeros(0, int), trust, *states, levels
    module.carry(torch.tensor(weights), Reader(*map(torch.tensor, parts)))
    n_background = module.background_encoder.sizes[1]
    module.decoder.first.weight[:, n_background : n_background + len(weights)] = 0
    return trust


def _best_genes(information: np.ndarray) -> np.ndarray:
    order = np.argsort(-information, axis=1, kind="stable")
    ranked = np.take_along_axis(information, order, axis=1)
    return np.unique(order[ranked.cumsum(axis=1) - ranked < _READ_SHARE * ranked.sum(axis=1, keepdims=True)])


def _states(means: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge labels with like means, until few enough are left."""
    states, code = np.unique(means, axis=0, return_inverse=True)
    shares = np.bincount(code.ravel(), shares)
    if len(states) <= _MAX_STATES:
        return states, shares
    clusters = KMeans(_MAX_STATES, n_init=1, random_state=0).fit(states, sample_weight=np.sqrt(shares))
    return clusters.cluster_centers_, np.bincount(clusters.labels_, shares, _MAX_STATES)
