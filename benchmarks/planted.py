"""Experiments with a known answer, made from real cells by dealing out labels and thinning counts."""

from functools import cache
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
from scipy import sparse, special, stats
from screens import DATA

from scident import Design

INERT = ["control", "ATF2", "CAV1", "CD86", "ETV7", "IRF7", "MARCH8", "PDCD1LG2", "STAT5A"]
# Papalexi's strong targets, by the response that they share.
RESPONSE_CLASSES = dict.fromkeys(["STAT1", "JAK2", "IFNGR1", "IFNGR2"], "interferon gamma") | {
    name: name for name in ("IRF1", "SMAD4", "control")
}


class Experiment(NamedTuple):
    """Cells, their design, and the true log2 fold changes as targets by genes, where those are known.

    ``obs["sample"]`` is what a pseudobulk method sums over.
    """

    adata: anndata.AnnData
    design: Design
    truth: pd.DataFrame | None = None


def design(**keywords):
    return Design(perturbation_key="perturbation", control="control", **keywords)


@cache
def read(name):
    return anndata.read_h5ad(DATA / f"{name}.h5ad")


def blood(treated=False, cell_type=None):
    """Kang's cells with all genes: the untreated ones, or all."""
    adata = read("kang2018_ifnb")
    kept = (adata.obs["is_control"] | treated) & (cell_type is None or adata.obs["cell_type"] == cell_type)
    adata = adata[kept].copy()
    adata.obs = adata.obs[["perturbation", "donor", "cell_type"]].assign(sample=adata.obs["donor"])
    return adata


def inert():
    """Papalexi's controls, and the cells of its targets that do nothing."""
    adata = read("papalexi2021_sceptre")
    adata = adata[adata.obs["perturbation"].isin(INERT)].copy()
    adata.obs = adata.obs[["replicate", "total_counts"]].assign(sample=adata.obs["replicate"])
    return adata


def deal(adata, rng, n_targets, n_cells, names=None):
    """Give each target random cells, and make the rest controls. Return zero effects, and the codes."""
    names = names or [f"T{k:02}" for k in range(n_targets)]
    code = np.full(adata.n_obs, n_targets)
    code[rng.permutation(adata.n_obs)[: n_targets * n_cells]] = np.repeat(np.arange(n_targets), n_cells)
    adata.obs["perturbation"] = np.array([*names, "control"])[code]
    return pd.DataFrame(0.0, names, adata.var_names), code


def thin(adata, rng, log2_kept, row):
    """Keep each count of cell i and gene j with the chance ``2 ** log2_kept[row[i], j]``."""
    counts = sparse.csr_matrix(adata.X)
    chance = np.exp2(np.asarray(log2_kept)[np.repeat(row, np.diff(counts.indptr)), counts.indices])
    counts.data = rng.binomial(counts.data.astype(int), chance).astype(np.float32)
    counts.eliminate_zeros()
    adata.X = counts


def plant(adata, rng, truth, code):
    """Write the effects into the counts. A gene that rises is first thinned in every cell."""
    effects = np.vstack([truth, np.zeros(adata.n_vars)])
    thin(adata, rng, effects - effects.max(axis=0), code)


def pick(adata, rng, n_genes, low=0.3, high=5):
    mean = np.ravel(adata.X.mean(axis=0))
    return rng.choice(np.flatnonzero((low < mean) & (mean < high)), n_genes, replace=False)


def abundant_genes(rng):
    adata = blood()
    truth, code = deal(adata, rng, 3, 1000)
    truth[["FTH1", "FTL", "TIMP1"]] = 2.0
    plant(adata, rng, truth, code)
    return Experiment(adata, design(), truth)


def uneven_guides(rng):
    """Three genes halve in each of ten targets, whose guides have the efficacies 1, 0.7 and 0."""
    adata = inert()
    truth, code = deal(adata, rng, 10, 300)
    for row in range(len(truth)):
        truth.iloc[row, pick(adata, rng, 3)] = -1.0
    guide = np.where(code < 10, rng.integers(3, size=adata.n_obs), rng.integers(4, size=adata.n_obs))
    effects = np.vstack([truth, np.zeros(adata.n_vars)])
    thin(adata, rng, np.vstack([effects, 0.7 * effects, 0 * effects, 0 * effects]), 11 * guide + code)
    adata.obs["guide"] = adata.obs["perturbation"] + "_" + guide.astype(str)
    return Experiment(adata, design(batch_key="replicate", guide_key="guide"), truth)


def steady_genes(rng):
    """Each of 16 targets lowers 40 well-expressed genes that are not highly variable by 30%."""
    import scanpy as sc

    adata = blood()
    variable = sc.pp.highly_variable_genes(adata, n_top_genes=2000, flavor="seurat_v3", inplace=False)
    steady = np.flatnonzero(~variable["highly_variable"] & (np.ravel((adata.X > 0).mean(axis=0)) > 0.3))
    truth, code = deal(adata, rng, 16, 150)
    for row in range(len(truth)):
        truth.iloc[row, rng.choice(steady, 40, replace=False)] = np.log2(0.7)
    plant(adata, rng, truth, code)
    return Experiment(adata, design(), truth)


def one_gene(rng):
    adata = blood()
    truth, code = deal(adata, rng, 15, 200)
    common = np.flatnonzero(np.ravel((adata.X > 0).mean(axis=0)) > 0.3)
    for row, gene in enumerate(rng.choice(common, 15, replace=False)):
        truth.iloc[row, gene] = np.log2(0.2)
    plant(adata, rng, truth, code)
    return Experiment(adata, design(), truth)


def three_guides_a_cell(rng):
    """Twenty of 50 targets halve three genes each. Ten more guides are controls."""
    adata = inert()
    truth = pd.DataFrame(0.0, [f"T{k:02}" for k in range(50)], adata.var_names)
    for row in range(20):
        truth.iloc[row, pick(adata, rng, 3)] = -1.0
    carried = rng.random((adata.n_obs, 60)) < 3 / 60
    thin(adata, rng, carried[:, :50] @ truth.to_numpy(), np.arange(adata.n_obs))
    adata.obs["perturbation"] = ["+".join(truth.index[row[:50]]) or "control" for row in carried]
    return Experiment(adata, design(batch_key="replicate"), truth)


def paired_donors(rng, n_donors):
    """Half of each donor's monocytes have 100 genes moved by 1 in log2, give or take 0.25 by donor."""
    adata = blood(cell_type="CD14 Mono")
    donors = rng.choice(adata.obs["donor"].unique().tolist(), n_donors, replace=False)
    adata = adata[adata.obs["donor"].isin(donors)].copy()
    truth, code = deal(adata, rng, 1, adata.n_obs // 2)
    truth.iloc[0, pick(adata, rng, 100, 0.2, 20)] = rng.choice([-1.0, 1.0], 100)
    shape = n_donors, adata.n_vars
    effects = np.stack([truth.to_numpy() * rng.normal(1, 0.25, shape), np.zeros(shape)])
    effects += rng.normal(0, 0.5, shape) + rng.normal(0, 0.1, effects.shape)
    effects = effects.reshape(2 * n_donors, -1)
    donor = pd.Index(donors).get_indexer(adata.obs["donor"])
    thin(adata, rng, effects - effects.max(axis=0), code * n_donors + donor)
    return Experiment(adata, design(replicate_key="donor"), truth)


def many_changes(rng, cells, n_cells, **keywords):
    """Each of eight targets moves a tenth of the genes, by a normal amount."""
    adata = cells()
    truth, code = deal(adata, rng, 8, n_cells)
    truth[:] = rng.normal(0, 0.7, truth.shape) * (rng.random(truth.shape) < 0.1)
    plant(adata, rng, truth, code)
    return Experiment(adata, design(**keywords), truth)


def half_depth(rng, cells):
    adata = cells()
    truth, code = deal(adata, rng, 10, 300)
    thin(adata, rng, np.outer([-1, 0], np.ones(adata.n_vars)), (code == 10).astype(int))
    return Experiment(adata, design(), truth)


def tied_to_a_covariate(rng, skewed=False):
    """Whether a guide is detected depends on the share of mitochondrial counts, which is declared."""
    adata = inert()
    mitochondrial = adata[:, adata.var_names.str.startswith("MT-")].X.sum(axis=1)
    share = np.ravel(mitochondrial) / adata.obs["total_counts"].to_numpy()
    rank = stats.norm.ppf(stats.rankdata(share) / (adata.n_obs + 1))
    names = [f"T{k:02}" for k in range(8)]
    detected = rng.random(adata.n_obs) < special.expit(0.5 * rank)
    adata.obs["perturbation"] = np.where(detected, rng.choice(names, adata.n_obs), "control")
    adata.obs["mito"] = share if skewed else rank
    keywords = {"batch_key": "replicate", "continuous_covariate_keys": "mito"}
    return Experiment(adata, design(**keywords), pd.DataFrame(0.0, names, adata.var_names))


def donors_in_arms(rng, n_each, lanes=False):
    """Untreated donors, dealt into two arms: all their cells, or those of one large type."""
    adata = blood(cell_type=rng.choice(np.array([None, "CD14 Mono", "CD4 Naive T"])))
    donors = rng.permutation(adata.obs["donor"].unique().tolist())[: 2 * n_each]
    adata = adata[adata.obs["donor"].isin(donors)].copy()
    place = pd.Index(donors).get_indexer(adata.obs["donor"])
    adata.obs["perturbation"] = np.where(place < n_each, "case", "control")
    adata.obs["lane"] = (place % n_each).astype(str)
    keywords = {"replicate_key": "donor", "batch_key": "lane" if lanes else None}
    return Experiment(adata, design(**keywords), pd.DataFrame(0.0, ["case"], adata.var_names))


def half_swapped(rng):
    """Treated and untreated cells of eight donors, with the labels of four donors swapped."""
    adata = blood(True, rng.choice(np.array([None, "CD14 Mono", "CD4 Naive T"])))
    swapped = adata.obs["donor"].isin(rng.permutation(adata.obs["donor"].unique().tolist())[:4])
    adata.obs["perturbation"] = np.where(
        (adata.obs["perturbation"] == "control") ^ swapped, "control", "case"
    )
    return Experiment(adata, design(replicate_key="donor"), pd.DataFrame(0.0, ["case"], adata.var_names))


def pairs(rng, magnitude):
    """A and B each cut 20 genes to a quarter, in three triples. A+B has ``magnitude`` times their sum."""
    adata = inert()
    names = [name for k in range(3) for name in (f"A{k}", f"B{k}", f"A{k}+B{k}")]
    truth, code = deal(adata, rng, 9, 500, names)
    for k in range(3):
        truth.iloc[3 * k : 3 * k + 3, pick(adata, rng, 20, high=8)] = np.outer(
            [-2, -2, -4 * magnitude], np.ones(20)
        )
    plant(adata, rng, truth, code)
    return Experiment(adata, design(batch_key="replicate"), truth)


def gasperini():
    """The screen with its guides called at 5 UMIs, and the pairs that sceptre tests."""
    adata = read("gasperini2019_highmoi").copy()
    carried = sparse.csr_matrix(adata.obsm["guide_counts"]).toarray() >= 5
    guides, targets = (np.asarray(adata.uns[name]) for name in ("guide_names", "guide_targets"))
    adata.obs["perturbation"] = [
        "+".join(sorted(set(targets[row]) - {"control"})) or "control" for row in carried
    ]
    adata.obs["guide"] = ["+".join(guides[row]) for row in carried]
    tables = [pd.read_csv(DATA / "peers" / f"gasperini_{kind}_pairs.csv") for kind in ("promoter", "cis")]
    listed = pd.concat(tables, keys=["promoter", "enhancer"], names=["kind", None]).reset_index("kind")
    listed["perturbation"] = listed["grna_group"].str.removesuffix("_TSS")
    listed["gene"] = listed["response_id"].map(pd.Series(adata.var_names, adata.var["gene_id"]))
    listed = listed[listed["perturbation"].isin(targets)].dropna()[["kind", "perturbation", "gene"]]
    keywords = {"batch_key": "batch", "guide_key": "guide", "moi": "high"}
    return Experiment(adata, design(**keywords)), listed.reset_index(drop=True)
