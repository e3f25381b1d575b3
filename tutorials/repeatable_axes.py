# %% [markdown]
# # The same axes on every run
#
# Two runs of a contrastive VAE can fit equally well and still disagree on what "salient axis 1" is. Here we
# watch that happen under the standard prior, and then stop it with the fixed one.
#
# Open this file in Jupyter with jupytext. Setting `SCIDENT_SMALL=1` runs it on fewer cells and steps.

# %%
import os

from matplotlib import pyplot as plt

import scident
from scident.model import Frame, MOCOcVAE

small = bool(os.environ.get("SCIDENT_SMALL"))
training = {"max_steps": 200 if small else None, "enable_progress_bar": False}
adata = scident.datasets.demo_screen(n_cells=1000 if small else 4000)
MOCOcVAE.setup_anndata(adata, perturbation_key="perturbation", control="control")

# %% [markdown]
# ## Two seeds, two priors
#
# Each point is a held-out cell, placed by its first salient axis in two runs. Agreement is the diagonal.

# %%
models = {}
figure, panels = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
for prior, panel in zip(["standard", "fixed"], panels, strict=True):
    models[prior] = [MOCOcVAE(adata, n_salient_latent=4, salient_prior=prior, seed=seed) for seed in (1, 2)]
    for model in models[prior]:
        model.train(**training)
    held_out = model.validation_indices
    panel.scatter(*(model.get_latent_representation(indices=held_out)[:, 0] for model in models[prior]), s=6)
    panel.set(title=f"{prior} prior", xlabel="seed 1", ylabel="seed 2")

# %% [markdown]
# `stability` puts numbers on it, for embeddings from any tool. The standard prior finds much the same
# space, as a linear map shows, but turns it differently each time.

# %%
for prior, pair in models.items():
    runs = [model.get_latent_representation() for model in pair]
    found = scident.tl.stability(
        adata, runs, perturbation_key="perturbation", control="control", indices=held_out
    )
    scident.pl.axis_agreement(found.axes).figure.suptitle(f"{prior} prior")

# %% [markdown]
# Given a model, `scident.tl.stability(adata, model)` does the refits itself, and adds a shuffled null.
#
# ## What is guaranteed for this fit

# %%
model = models["fixed"][0]
model.identifiability()

# %%
ax = scident.pl.training_curves(model)
ax = scident.pl.training_curves(model, panel="cka")
ax = scident.pl.perturbation_axes(adata, model)

# %% [markdown]
# ## Another lab, the same axes
#
# The frame is a small JSON file. A model that is given it lands on its axes, whatever cells it trains on.

# %%
model.frame.save("frame.json", overwrite=True)
theirs = MOCOcVAE(adata, n_salient_latent=4, salient_prior=Frame.load("frame.json"))
theirs.frame.means.round(1)
