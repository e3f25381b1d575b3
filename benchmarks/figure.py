"""The README's picture: held-out cells of Kang under the default model, from two seeds."""

from pathlib import Path

import held_out
import numpy as np
import scanpy as sc
from matplotlib import pyplot as plt
from screens import SCREENS

if __name__ == "__main__":
    adata = SCREENS["kang"].load()
    test, runs = held_out.split(adata)[1], held_out.runs("kang", adata, "fixed", 2)
    cells = adata[test].copy()
    cells.obsm["background"] = runs[0]["background"][test]
    sc.pp.neighbors(cells, use_rep="background")
    sc.tl.umap(cells)
    cells.obsm["X_seeds"] = np.column_stack([run["salient"][test, 0] for run in runs])

    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    style, colours = {"size": 9, "show": False}, {"control": "#8a8f98", "IFNB": "#c0392b"}
    sc.pl.umap(cells, color="cell_type", ax=axes[0], title="Background: cell types apart", **style)
    sc.pl.umap(
        cells, color="perturbation", palette=colours, ax=axes[1], title="Background: treatment mixed", **style
    )
    sc.pl.embedding(
        cells,
        "X_seeds",
        color="perturbation",
        ax=axes[2],
        title="Salient: treatment, on every run",
        legend_loc=None,
        **style,
    )
    axes[2].set(xlabel="salient axis 1, seed 0", ylabel="salient axis 1, seed 1")
    figure.savefig(Path(__file__).resolve().parents[1] / "docs" / "kang.png", dpi=110)
