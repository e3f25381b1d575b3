"""ContrastiveVI with its tutorial's settings, a plain VAE, and contrastive PCA."""

import numpy as np
import scvi
import store
from scipy import sparse

from scident.linear import ContrastivePCA


def contrastive_vi(adata, *, n_latent, seed, steps, callbacks=(), accelerator="cpu"):
    """Train ContrastiveVI for a number of steps of 128 + 128 cells; return both blocks."""
    scvi.settings.seed = seed
    adata = adata.copy()
    scvi.external.ContrastiveVI.setup_anndata(adata)
    model = scvi.external.ContrastiveVI(
        adata, n_background_latent=n_latent, n_salient_latent=n_latent, use_observed_lib_size=False
    )
    control = (adata.obs["perturbation"] == "control").to_numpy()
    model.train(
        background_indices=np.flatnonzero(control),
        target_indices=np.flatnonzero(~control),
        max_epochs=steps,
        max_steps=steps,
        accelerator=accelerator,
        enable_progress_bar=False,
        callbacks=list(callbacks),
    )
    return store.latents(model)


def plain_vae(adata, *, n_latent, seed, steps):
    """Train scVI on all cells. It has one latent, which stands for both blocks."""
    scvi.settings.seed = seed
    adata = adata.copy()
    scvi.model.SCVI.setup_anndata(adata)
    model = scvi.model.SCVI(adata, n_latent=n_latent, gene_likelihood="nb")
    model.train(
        max_epochs=steps,
        max_steps=steps,
        accelerator="cpu",
        enable_progress_bar=False,
        plan_kwargs={"n_epochs_kl_warmup": None, "n_steps_kl_warmup": steps // 4},
    )
    latent = model.get_latent_representation()
    return {"background": latent, "salient": latent}


def contrastive_pca(adata, n_latent, size_factor_key):
    """Take cPCA of log counts, with its own choice of contrast, and PCA of the controls as the background."""
    size = adata.obs[size_factor_key].to_numpy(float) if size_factor_key else np.ravel(adata.X.sum(axis=1))
    values = (sparse.diags(np.median(size) / np.maximum(size, 1e-9)) @ sparse.csr_matrix(adata.X)).log1p()
    control = (adata.obs["perturbation"] == "control").to_numpy()
    return {
        "background": ContrastivePCA(n_latent).fit(values[control]).transform(values),
        "salient": ContrastivePCA(n_latent)
        .fit(values[~control], background=values[control])
        .transform(values),
    }
