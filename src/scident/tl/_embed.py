"""Putting the latents where scanpy finds them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData

from scident._keys import obsm_key

from ._inputs import is_model

if TYPE_CHECKING:
    from scident.model import MOCOcVAE, MultiGroupVAE


def embed(adata: AnnData, model: MOCOcVAE | MultiGroupVAE, *, key_added: str = "scident") -> None:
    """Embed every cell, labelled or not, by its posterior means.

    Returns
    -------
    Nothing. Sets ``adata.obsm["X_scident_background"]`` and ``adata.obsm["X_scident_salient"]``, with
    ``key_added`` in place of ``scident``. For a model of groups, the blocks are ``shared`` and ``private``.
    """
    latents: list[Any]
    if is_model(model):
        latents = model._reading(adata).means(np.arange(adata.n_obs))
    else:  # a cell is zero in the private blocks of other groups
        latents = [model.get_latent_representation(adata, representation_kind=x) for x in model.blocks]
    keys = [obsm_key(key_added, block) for block in model.blocks]
    adata.obsm = {**adata.obsm, **dict(zip(keys, latents, strict=True))}
