# %% [markdown]
# # A screen, from counts to clusters
#
# This notebook simulates a screen, so that we know the answer: four cell types, and eight targets that
# switch on four gene programmes. For your own data, replace the first cell with `sc.read_h5ad(...)`.
#
# Open it in Jupyter with jupytext. Setting `SCIDENT_SMALL=1` runs it on fewer cells.

# %%
import os

import pandas as pd
import scanpy as sc

import scident

adata = scident.datasets.demo_screen(n_cells=1000 if os.environ.get("SCIDENT_SMALL") else 4000)
adata.layers["counts"] = adata.X.copy()
sc.pp.normalize_total(adata)
sc.pp.log1p(adata)
adata.obs["perturbation"].value_counts()

# %% [markdown]
# ## Train
#
# The model reads raw counts, so we name their layer. `select_genes` marks genes and removes none.

# %%
scident.pp.select_genes(adata, layer="counts", n_top_genes=2000)
scident.model.MOCOcVAE.setup_anndata(
    adata, layer="counts", perturbation_key="perturbation", control="control"
)
model = scident.model.MOCOcVAE(adata, seed=0)
model.train()
print(model.report())

# %% [markdown]
# Read the report first. If no axis is active, or a constraint is not met, the pictures below would mislead.
#
# ## Look at each block
#
# The background should show cell types with the programmes mixed, and the salient block the reverse.

# %%
scident.tl.embed(adata, model)
for block in "background", "salient":
    sc.pp.neighbors(adata, use_rep=f"X_scident_{block}")
    sc.tl.umap(adata)
    sc.pl.umap(adata, color=["cell_type", "programme"], title=[f"{block}: cell type", f"{block}: programme"])

# %% [markdown]
# Targets that do the same thing fall into the same salient cluster. Leiden clustering needs
# `pip install igraph`.

# %%
sc.tl.leiden(adata, resolution=0.3, flavor="igraph", n_iterations=2)
pd.crosstab(adata.obs["perturbation"], adata.obs["leiden"])

# %% [markdown]
# ## Put numbers on it
#
# Each accuracy is that of a classifier that tries to read a label from one block. Compare it with `chance`.

# %%
scident.tl.evaluate(adata, model, cluster_key="programme", label_keys=["cell_type"])

# %% [markdown]
# ## Which genes moved?
#
# Decode one target's cells as they are, and again with the salient latent at zero.

# %%
cells = adata.obs["perturbation"] == "P1T1"
perturbed = model.get_normalized_expression(indices=cells).mean()
unperturbed = model.get_normalized_expression(indices=cells, as_control=True).mean()
(perturbed / unperturbed).rename("fold change").sort_values(ascending=False).head(10)
