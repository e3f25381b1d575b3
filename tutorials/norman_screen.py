# %% [markdown]
# # A CRISPR screen with pairs
#
# Norman et al. 2019 switched on genes in K562 cells, alone and in pairs. We ask which did something, which
# act alike, how many cells responded, and which pairs do not add up.
#
# Open this file in Jupyter with jupytext. It downloads 699 MB. Setting `SCIDENT_SMALL=1` runs it on a small
# simulated screen with the same columns, and downloads nothing.

# %%
import os

import scident
from scident import pl, tl
from scident.model import MOCOcVAE

small = bool(os.environ.get("SCIDENT_SMALL"))
if small:
    cells = scident.datasets.demo_screen(n_cells=1500)
    adata = scident.datasets.spike_in_screen(
        cells, n_programmes=2, targets_per_programme=2, n_pairs=2, n_lanes=2, escape_fraction=0.2
    )
    adata.obs["gemgroup"] = adata.obs["lane"]
else:
    adata = scident.datasets.norman_2019()

# %% [markdown]
# ## Check the design
#
# This takes no time, and shows targets that have too few cells, or no controls in their lanes.

# %%
keys = {"perturbation_key": "perturbation", "control": "control", "batch_key": "gemgroup"}
audit = tl.audit(adata, **keys)
print(audit)
_ = pl.audit(audit)

# %% [markdown]
# ## Hits and their genes
#
# These tests need the setup, and no training.

# %%
MOCOcVAE.setup_anndata(adata, **keys)
model = MOCOcVAE(adata, n_salient_latent=20, seed=0)
hits = tl.hits(adata, model)
pl.hits(hits)
hits.head()

# %%
genes = tl.genes(adata, model)
pl.genes(genes)
genes.head()

# %% [markdown]
# ## Programmes
#
# Training gives the salient axes. Each is read as a list of genes, and targets are clustered by their shifts.

# %%
model.train(max_steps=200 if small else None, enable_progress_bar=False)
programmes = tl.programmes(adata, model, hits=hits)
pl.programmes(programmes)
{name: members[:5] for name, members in programmes.gene_sets().items()}

# %% [markdown]
# ## Responders and pairs
#
# A pair is tested if both of its singles are in the screen. A magnitude above 1 is synergy.

# %%
responders = tl.responders(adata, model, hits=hits)
pl.responders(responders)
pairs = tl.interactions(adata, model)
pl.interactions(pairs)
pairs.head()

# %% [markdown]
# ## One page for your colleagues
#
# The command `scident run` does all of the above, and writes the same page.

# %%
results = scident.report.Results(
    model, audit, hits, genes, responders, programmes, pairs, tl.trust(adata, model)
)
scident.report.write(results, "norman.html", title="Norman et al. 2019")
results.findings()
