"""Genes by targets, and a predicted change."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.figure import Figure

from scident._arguments import require_whole
from scident._labels import Labels, match_labels

from ._style import BLUE, GREY, RED, legend, panel, rows_panel, short, title

_NAMED_GENES = 8


def genes(
    table: pd.DataFrame,
    perturbations: Labels | None = None,
    *,
    max_targets: int = 20,
    max_genes: int = 16,
    fdr: float = 0.05,
) -> Figure:
    """Draw the leading genes of :func:`scident.tl.genes` for some targets, with dots within ``fdr``.

    By default the targets are those with the most evidence. They take turns to bring their best genes.
    """
    require_whole(1, max_targets=max_targets, max_genes=max_genes)
    tested = table.dropna(subset="gene")
    strength = np.square(tested["score"]).groupby(tested["perturbation"], observed=True).sum()
    labels = strength.nlargest(max_targets).index.tolist()
    if perturbations is not None:
        labels = match_labels("perturbations", perturbations, strength.index, "the tested targets")
    part = tested[tested["perturbation"].isin(labels)].astype({"perturbation": str, "gene": str})
    part = part.assign(
        weak=part["qvalue"] > fdr,
        turn=part.groupby("perturbation").cumcount(),
        row=pd.Index(labels).get_indexer(part["perturbation"]),
    )
    best = part.sort_values(["weak", "turn", "row"]).drop_duplicates("gene").head(max_genes)
    names = best.sort_values(["row", "log2_fold_change"])["gene"]
    change, qvalue = (
        part.pivot(index="perturbation", columns="gene", values=column).loc[labels, names].to_numpy()
        for column in ("log2_fold_change", "qvalue")
    )
    figure, ax = rows_panel(labels)
    figure.set_figheight(figure.get_figheight() + 0.7)
    limit = min(np.abs(change).max(initial=0.5), 3)
    edges = (np.arange(n + 1) - 0.5 for n in change.shape[::-1])
    image = ax.pcolormesh(*edges, change, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.plot(*np.nonzero(fdr >= qvalue.T), "o", color="black", markeredgecolor="white", markersize=4)
    ax.set_xticks(range(len(names)), map(short, names), rotation=90, parse_math=False)
    figure.colorbar(image, location="top", label="log2 fold change from controls", extend="both", aspect=30)
    return figure


def volcano(table: pd.DataFrame, perturbation: Hashable) -> Figure:
    """Draw one target's genes, from :func:`scident.tl.genes`, and name the most significant."""
    tested = table.dropna(subset="gene")
    label = match_labels("perturbation", perturbation, tested["perturbation"].unique(), "the tested targets")[
        0
    ]
    part = tested[tested["perturbation"] == label]
    x, y, found = part["log2_fold_change"], -np.log10(part["pvalue"].clip(1e-300)), part["qvalue"] <= 0.05
    figure, ax = panel()
    ax.scatter(x, y, s=8, c=np.where(found, np.where(x > 0, RED, BLUE), GREY), rasterized=True)
    # Names are stacked in the margin, in the order of their points, so that none covers another.
    for rank, row in enumerate(part.index[found][:_NAMED_GENES]):
        ax.annotate(
            short(part.loc[row, "gene"]),
            (x[row], y[row]),
            (1.02, 0.97 - 0.09 * rank),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.4, "relpos": (0, 0.5)},
            parse_math=False,
        )
    ax.set(xlabel="log2 fold change from controls", ylabel="-log10 p")
    title(figure, f"{short(label)}: {found.sum()} genes at FDR 0.05")
    return figure


def counterfactual(prediction: AnnData, *, max_genes: int = 20) -> Figure:
    """Draw the genes that :func:`scident.tl.counterfactual` moves most, averaged over its cells."""
    require_whole(1, max_genes=max_genes)
    layers = prediction.X, *(prediction.layers[name] for name in ("factual", "low", "high"))
    predicted, factual, low, high = (np.mean(layer, axis=0) for layer in layers)
    top = np.argsort(-np.abs(np.log1p(predicted) - np.log1p(factual)))[:max_genes]
    (figure, ax), y = rows_panel(prediction.var_names[top]), np.arange(len(top))
    ax.hlines(y, low[top], high[top], color=RED)
    ax.plot(factual[top], y, "o", color=GREY, label="as they are")
    ax.plot(predicted[top], y, "o", color=RED, label=f"predicted, {prediction.uns['interval']:.0%} interval")
    ax.set(xscale="log", xlabel="expected counts in a cell")
    title(figure, f"Cells as {short(prediction.uns['to'])}")
    legend(figure)
    return figure
