"""LEMUR and Milo. They run in their own environment, with pylemur, pertpy, rpy2 and R's edgeR.

Usage: python benchmarks/background_peers.py METHOD FOLDER. Each h5ad file there gets a CSV file.
The cells have ``perturbation`` and ``sample``. Each target is compared with the controls by itself.
"""

import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scanpy as sc

N_AXES = 15
MIN_NEIGHBOURHOOD = 50


def logged(adata):
    sc.pp.normalize_total(adata := adata.copy())
    sc.pp.log1p(adata)
    adata.X = adata.X.toarray()
    return adata


def lemur(adata):
    """pylemur fits and predicts, and has no test. The rest follows the paper's neighbourhoods.

    Half of the cells are held out. For each gene, the others choose the one of 100 random directions that
    best follows the predicted change, and the cut along it with the largest z. edgeR's quasi-likelihood test
    then compares the held-out cells beyond the cut, summed by sample.
    """
    import pylemur
    from rpy2 import robjects
    from rpy2.robjects import numpy2ri

    rng = np.random.default_rng(0)
    values = logged(adata)
    seen = rng.random(adata.n_obs) < 0.5
    model = pylemur.tl.LEMUR(values[seen].copy(), design="~ perturbation", n_embedding=N_AXES)
    model.fit(verbose=False)
    sides = [model.predict(new_condition=model.cond(perturbation=x)) for x in ("treated", "control")]
    change = sides[0] - sides[1]
    pairs = rng.integers(seen.sum(), size=(2, 100))
    directions = (model.embedding[pairs[0]] - model.embedding[pairs[1]]).T + 1e-9
    along, held_out = model.embedding @ directions, model.transform(values[~seen].copy()) @ directions
    alike = (change - change.mean(axis=0)).T @ ((along - along.mean(axis=0)) / along.std(axis=0))
    cells = adata[~seen]
    samples = pd.get_dummies(cells.obs["sample"].astype(str) + " " + cells.obs["perturbation"].astype(str))
    counts = cells.X.toarray()
    inside = np.zeros(counts.shape, bool)
    for gene, best in enumerate(np.abs(alike).argmax(axis=1)):
        options = []
        for sign in 1, -1:
            order = np.argsort(sign * along[:, best])
            n = np.arange(1, len(order) + 1)
            mean, square = (np.cumsum(change[order, gene] ** k) / n for k in (1, 2))
            z = np.abs(mean) / np.sqrt((square - mean**2 + 1e-12) / n) * (n >= MIN_NEIGHBOURHOOD)
            options.append((z.max(), sign, sign * along[order[z.argmax()], best]))
        _, sign, cut = max(options)
        inside[:, gene] = sign * held_out[:, best] <= cut
    member = samples.to_numpy(float)
    sums, sizes = (counts * inside).T @ member, (counts.sum(axis=1)[:, None] * inside).T @ member
    block, side = samples.columns.str.rsplit(" ", n=1, expand=True).to_frame().to_numpy().T
    matrix = np.c_[pd.get_dummies(block).to_numpy(float), side == "treated"]
    test = robjects.r(
        """function(counts, sizes, design) {
        cells <- edgeR::DGEList(counts, lib.size = rep(1, ncol(counts)))
        cells$offset <- log(sizes + 0.01)
        fit <- edgeR::glmQLFit(edgeR::estimateDisp(cells, design), design, robust = TRUE)
        p.adjust(edgeR::glmQLFTest(fit, coef = ncol(design))$table$PValue, "BH")}"""
    )
    with (robjects.default_converter + numpy2ri.converter).context():
        return pd.DataFrame({"gene": adata.var_names, "qvalue": test(sums, sizes, matrix)})


def milo(adata):
    """Milo on 30 principal components and 30 neighbours. The q-value is that of its best neighbourhood."""
    from abundance_peers import milo_tool

    values = logged(adata)
    sc.pp.pca(values, n_comps=30)
    sc.pp.neighbors(values, n_neighbors=30, transformer="sklearn")
    values.obs["unit"] = values.obs["sample"].astype(str) + " " + values.obs["perturbation"].astype(str)
    tool = milo_tool()
    data = tool.load(values)
    tool.make_nhoods(data["rna"], prop=0.1)
    data = tool.count_nhoods(data, sample_col="unit")
    tool.da_nhoods(data, design="~sample + perturbation", solver="edger")
    return pd.DataFrame({"qvalue": [data["milo"].var["SpatialFDR"].min()]})


if __name__ == "__main__":
    method, folder = sys.argv[1:]
    for source in sorted(Path(folder).glob("*.h5ad")):
        adata = anndata.read_h5ad(source)
        tables = []
        for name in adata.uns["targets"]:
            cells = adata[adata.obs["perturbation"].isin([name, "control"])].copy()
            cells.obs["perturbation"] = np.where(cells.obs["perturbation"] == name, "treated", "control")
            cells.obs["sample"] = cells.obs["sample"].astype(str)
            tables.append({"LEMUR": lemur, "Milo": milo}[method](cells).assign(perturbation=name))
        pd.concat(tables).to_csv(source.with_suffix(".csv"), index=False)
