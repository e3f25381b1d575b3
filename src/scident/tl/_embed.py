"""Putting the latents where scanpy finds them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anndata import AnnData

from scident._keys import obsm_key

if TYPE_CHECKING:
    from scident.model import MOCOcVAE, MultiGroupVAE


def embed(adata: AnnData, model: MOCOcVAE | MultiGroupVAE, *, key_added: str = "scident") -> None:
    """Embed every cell, labelled or not, by its posterior means.

    Returns
    -------
    Nothing. Sets ``adata.obsm["X_scident_background"]`` and ``adata.obsm["X_scident_salient"]``, with
    ``key_added`` in place of ``scident``. For a model of groups, the blocks are ``shared`` and ``private``.
    """
    latents = {
        block: model.get_latent_representation(adata, representation_kind=block) for block in model.blocks
    }
    adata.obsm = {**adata.obsm, **{obsm_key(key_added, block): values for block, values in latents.items()}}
