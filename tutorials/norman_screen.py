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
# A design says which column holds what. Its audit reads no counts, and shows targets that have too few cells,
# or no controls in their lanes.

# %%
design = scident.Design(perturbation_key="perturbation", control="control", batch_key="gemgroup")
audit = tl.audit(adata, design)
print(audit)
_ = pl.audit(audit)

# %% [markdown]
# ## Hits and their genes
#
# These tests need the design, and no model. They take every expressed gene.

# %%
hits = tl.hits(adata, design)
pl.hits(hits)
hits.head()

# %%
genes = tl.genes(adata, design)
pl.genes(genes)
genes.head()

# %% [markdown]
# The self-check puts groups of controls through the same tests. About one p-value in 20 should be under 0.05.

# %%
check = tl.self_check(adata, design)
check.head()

# %% [markdown]
# ## Programmes
#
# Training gives the salient axes. Each is read as a list of genes, and targets are clustered by their shifts.

# %%
MOCOcVAE.setup_anndata(adata, design)
model = MOCOcVAE(adata, n_salient_latent=20, seed=0)
model.train(max_steps=200 if small else None, enable_progress_bar=False)
programmes = tl.programmes(adata, model, hits=hits)
pl.programmes(programmes)
{name: members[:5] for name, members in programmes.gene_sets().items()}

# %% [markdown]
# ## Responders and pairs
#
# A pair is tested against the summed log fold changes of its singles, if both are in the screen. A magnitude
# above 1 is synergy.

# %%
responders = tl.responders(adata, design, hits=hits)
pl.responders(responders)
pairs = tl.interactions(adata, design)
pl.interactions(pairs)
pairs.head()

# %% [markdown]
# ## One page for your colleagues
#
# `scident.analyse(adata, design)` does all of the above in one call, as does the command `scident run`.

# %%
results = scident.report.Results(
    model, audit, hits, genes, responders, programmes, pairs, tl.trust(adata, model), self_check=check
)
scident.report.write(results, "norman.html", title="Norman et al. 2019")
results.findings()
