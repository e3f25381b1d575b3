"""All that is known of each target, in one row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from scident._keys import CONTROL_GUIDE, HIT, MIN_SEPARATION
from scident.pl._tables import prominence

from ._wording import arrow

if TYPE_CHECKING:
    from ._results import Results

_LEADING_GENES = 4


def target_table(results: Results) -> pd.DataFrame:
    """Return one row per target: the hits from the largest, then the others."""
    table = ranked(results)
    response = results.responders.targets
    return table.join(tally(results, "perturbation", table.index)).assign(
        leading=leading(results.genes, results.fdr),
        pathway=best_pathways(results),
        efficiency=response["efficiency"].where(response["separation"] >= MIN_SEPARATION),
        cluster=float("nan") if results.programmes is None else results.programmes.clusters,
        cluster_name=cluster_names(results),
        n_genes=lambda table: table["n_up"] + table["n_down"],
    )


def prominent(genes: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Return the rows of the leading genes of each target, or of each target and group."""
    moved = changed(genes, fdr)
    moved = moved.iloc[np.argsort(-prominence(moved).to_numpy(), kind="stable")]
    return moved.groupby([*moved.filter(["perturbation", "group"])], observed=True).head(_LEADING_GENES)


def leading(genes: pd.DataFrame, fdr: float) -> pd.Series:
    """Name those genes."""
    top = prominent(genes, fdr)
    arrows = top["gene"].astype(str) + top["log2_fold_change"].map(arrow).astype(str)
    return arrows.groupby([top[key].astype(str) for key in top.filter(["perturbation", "group"])]).agg(
        " ".join
    )


def summary(hits: pd.DataFrame | None, genes: pd.DataFrame | None, fdr: float) -> pd.DataFrame | None:
    """Return each comparison's test, with how many of its genes rose and fell, and the leading ones."""
    if hits is None or genes is None:
        return None
    moved = changed(genes, fdr)
    rose = moved["log2_fold_change"] > 0
    counts = (
        pd.DataFrame({"n_up": rose, "n_down": ~rose})
        .groupby([moved[key].astype(str) for key in hits.index.names])
        .sum()
    )
    counts = counts.reindex(hits.index, fill_value=0).where(hits["pvalue"].notna(), axis=0)
    return (
        hits.join(counts)
        .assign(leading=leading(genes, fdr).reindex(hits.index))
        .sort_values("pvalue", kind="stable")
        .reset_index()
    )


def ranked(results: Results) -> pd.DataFrame:
    """Return the table of hits without the control guides: the hits from the largest, then the others."""
    table = results.hits[results.hits["status"] != CONTROL_GUIDE]
    return table.assign(is_hit=table["status"] == HIT).sort_values(["is_hit", "effect"], ascending=False)


def of_targets(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Return a table without the rows of contrasts."""
    return table[table["perturbation"].isin(results.hits.index)]


def changed(tests: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Return the significant rows."""
    return tests[tests["qvalue"] <= fdr]


def tally(results: Results, by: str, names: pd.Index) -> pd.DataFrame:
    """Count the tests of each target, or of each gene, and the rises and falls among them."""
    genes = results.genes
    found = genes["qvalue"] <= results.fdr
    rose = genes["log2_fold_change"] > 0
    masks = {"n_tested": genes["qvalue"].notna(), "n_up": found & rose, "n_down": found & ~rose}
    counts = {name: genes[by][mask].value_counts().rename(str) for name, mask in masks.items()}
    if results.all_genes is not None:
        counts["n_tested"] = results.all_genes.n_tested(by)
    return pd.DataFrame({name: count.reindex(names, fill_value=0) for name, count in counts.items()})


def cluster_names(results: Results) -> pd.Series:
    """Return the name of each hit's cluster, if it has one."""
    return pd.Series(dtype=object) if results.programmes is None else results.programmes.cluster_names


def best_pathways(results: Results) -> pd.Series:
    """Return each target's most enriched gene set, with the direction of its genes."""
    if results.target_pathways is None:
        return pd.Series(dtype=object)
    found = changed(results.target_pathways, results.fdr)
    best = found.sort_values("pvalue", kind="stable").drop_duplicates("perturbation")
    labels = [f"{row.pathway}{arrow(row.list == 'up')}" for row in best.itertuples()]
    return pd.Series(labels, best["perturbation"], object)
