# %% [markdown]
# # One treatment, many cell types and donors
#
# Kang et al. 2018 treated blood cells of eight donors with interferon beta. A drug study has the same shape.
# We find the genes that hold across donors, and predict how untreated cells would respond.
#
# Open this file in Jupyter with jupytext. It downloads 38 MB. Setting `SCIDENT_SMALL=1` runs it on a small
# simulated study with the same columns, and downloads nothing.

# %%
import os

import scanpy as sc

import scident
from scident import pl, tl
from scident.model import MOCOcVAE

small = bool(os.environ.get("SCIDENT_SMALL"))
if small:
    adata = scident.datasets.demo_screen(n_cells=2000)
    adata = adata[adata.obs["programme"].isin(["control", "P1"])].copy()
    adata.obs["perturbation"] = adata.obs["programme"].cat.rename_categories({"P1": "IFNB"})
    adata.obs["donor"] = [f"donor {i % 4}" for i in range(adata.n_obs)]
else:
    adata = scident.datasets.kang_2018()

# %% [markdown]
# ## Train
#
# Each condition was its own 10x run. So there is no batch to name: whatever differs between the two runs is
# counted as the treatment's effect.

# %%
scident.pp.select_genes(adata, n_top_genes=2000)
MOCOcVAE.setup_anndata(adata, perturbation_key="perturbation", control="control")
model = MOCOcVAE(adata, seed=0)
model.train(max_steps=300 if small else None, enable_progress_bar=False)
print(model.report())

# %% [markdown]
# ## Can we trust the split?
#
# The treatment should show in the salient block only. Cell type shows there too if the response depends on
# it.

# %%
trust = tl.trust(adata, model, keys=["cell_type", "donor"])
pl.trust(trust)
pl.programme_genes(tl.programmes(adata, model))
trust.round(2)

# %% [markdown]
# ## Genes, with donors as the unit
#
# Thousands of cells from eight donors are eight observations, not thousands. We test within one cell type, so
# that a change in the mix of types does not pass for a change in expression. Each donor gave both treated
# and untreated cells, so the test is paired. It needs a design, and no model.

# %%
cell_type = adata.obs["cell_type"].mode()[0]
chosen = adata.obs["cell_type"] == cell_type
by_donor = scident.Design(perturbation_key="perturbation", control="control", replicate_key="donor")
genes = tl.genes(adata, by_donor, indices=chosen)
pl.volcano(genes, "IFNB")
sc.get.rank_genes_groups_df(adata, "IFNB", key="scident_genes").head()

# %% [markdown]
# ## What would these controls do if treated?

# %%
controls = chosen & (adata.obs["perturbation"] == "control")
prediction = tl.counterfactual(adata, model, to="IFNB", indices=controls, n_samples=30)
pl.counterfactual(prediction)
prediction.var.nlargest(5, "log2_fold_change")
