"""The tables of a run. Each becomes a CSV file and a sheet of the workbook."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import pandas as pd

from scident._features import gene_symbols

from ._cell_table import cell_table
from ._targets import cluster_names

if TYPE_CHECKING:
    from ._results import Results

# A spreadsheet opens about a million rows. The workbook is for reading, and takes fewer.
_CSV_GENE_ROWS = 1_000_000
_SHEET_GENE_ROWS = 50_000


def _genes(genes: pd.DataFrame | None, fdr: float) -> pd.DataFrame | None:
    """Return the significant rows, and as many of each target's best as fit."""
    if genes is None:
        return None
    lists = _gene_lists(genes)
    room = max(_CSV_GENE_ROWS // max(lists.ngroups, 1), 1)
    return genes[(genes["qvalue"] <= fdr) | (lists.cumcount() < room)]


def _gene_lists(genes: pd.DataFrame) -> pd.api.typing.DataFrameGroupBy:
    return genes.groupby([key for key in ("perturbation", "group", "time") if key in genes], observed=True)


def flat(table: pd.DataFrame | None) -> pd.DataFrame | None:
    """Return a table with its index, if that has a name, as columns."""
    return None if table is None else table.reset_index(drop=not any(table.index.names))


def _guides(results: Results) -> pd.DataFrame:
    """Return each guide's verdict, if there is one, and the share of its cells that responded."""
    responses = results.responders.guides
    if results.guides is None:
        return responses
    return results.guides.guides.merge(responses.drop(columns="n_cells"), "left", ["perturbation", "guide"])


def _programme_genes(results: Results) -> pd.DataFrame | None:
    return None if results.programmes is None else results.programmes.genes.dropna(subset="list")


def _programme_targets(results: Results) -> pd.DataFrame | None:
    found = results.programmes
    if found is None:
        return None
    return found.targets.assign(cluster=found.clusters, cluster_name=cluster_names(results)).reset_index()


def _programmes(results: Results) -> pd.DataFrame | None:
    return None if (table := results.overview()) is None else table.reset_index()


def _as_returned(*names: str) -> dict[str, Callable[[Results], pd.DataFrame | None]]:
    """Return the makers of tables that are attributes of the results."""
    return {name: lambda results, name=name: flat(getattr(results, name)) for name in names}  # type: ignore[misc]


def _pseudobulk_counts(results: Results) -> pd.DataFrame | None:
    if (samples := results.pseudobulk) is None:
        return None
    return samples.to_df().T.set_axis(gene_symbols(samples.var)).rename_axis("gene").reset_index()


# To add a table, add a line. The index is not written, and None means that these results lack the table.
TABLES: dict[str, Callable[[Results], pd.DataFrame | None]] = {
    "hits": lambda results: results.hits.reset_index(),
    "genes": lambda results: _genes(results.genes, results.fdr),
    "guides": _guides,
    "targets": lambda results: None if results.guides is None else results.guides.targets.reset_index(),
    "proteins": lambda results: results.proteins,
    "responders": lambda results: results.responders.targets.reset_index(),
    "cells": cell_table,
    "programmes": _programmes,
    "programme_genes": _programme_genes,
    "programme_targets": _programme_targets,
    "programme_activities": lambda results: results.programmes and results.programmes.activities,
    "programme_pathways": lambda results: results.programme_pathways,
    "target_pathways": lambda results: results.target_pathways,
    "comparison": lambda results: None if results.comparison is None else results.comparison.matches,
    "interactions": lambda results: results.interactions.reset_index(),
    "contrast_genes": lambda results: _genes(results.contrast_genes, results.fdr),
    "genes_by_group": lambda results: _genes(results.genes_by_group, results.fdr),
    "programme_activities_by_group": lambda results: flat(results.activities_by_group),
    "group_interaction_genes": lambda results: _genes(results.group_interaction_genes, results.fdr),
    **_as_returned("contrasts", "signatures", "abundance", "hits_by_group", "responders_by_group"),
    **_as_returned("signatures_by_group", "proteins_by_group", "interactions_by_group", "guides_by_group"),
    **_as_returned("group_interactions", "group_interaction_signatures", "group_interaction_proteins"),
    **_as_returned("chromosome_loss", "fitness", "network"),
    **_as_returned("shifts"),
    "heterogeneity": lambda results: results.heterogeneity and flat(results.heterogeneity.targets),
    "heterogeneity_markers": lambda results: results.heterogeneity and results.heterogeneity.markers,
    "heterogeneity_genes": lambda results: (
        results.heterogeneity and _genes(results.heterogeneity.genes, results.fdr)
    ),
    "heterogeneity_cells": lambda results: results.heterogeneity and results.heterogeneity.cells,
    "cis": lambda results: results.cis and results.cis.pairs,
    "cis_self_check": lambda results: results.cis and flat(results.cis.self_check),
    "working_targets": lambda results: results.working_guides and flat(results.working_guides.targets),
    "working_genes": lambda results: results.working_guides and results.working_guides.genes,
    "power": lambda results: results.power and results.power.genes,
    "power_curves": lambda results: results.power and results.power.curves,
    "time_targets": lambda results: results.time_course and results.time_course.targets,
    "time_points": lambda results: results.time_course and results.time_course.points,
    "time_genes": lambda results: results.time_course and _genes(results.time_course.genes, results.fdr),
    "time_gene_points": lambda results: (
        results.time_course and _genes(results.time_course.gene_points, results.fdr)
    ),
    "replicate_hits": lambda results: results.replicates and results.replicates.hits,
    "replicate_genes": lambda results: results.replicates and results.replicates.genes,
    "pseudobulk_counts": _pseudobulk_counts,
    "pseudobulk_samples": lambda results: (
        results.pseudobulk and results.pseudobulk.obs.rename_axis("sample_id").reset_index()
    ),
    "dose_drugs": lambda results: results.doses and flat(results.doses.drugs),
    "dose_drugs_by_group": lambda results: results.drugs_by_group,
    "dose_genes": lambda results: results.doses and flat(results.doses.genes),
    "dose_programmes": lambda results: results.doses and flat(results.doses.programmes),
    "self_check": lambda results: None if results.self_check is None else results.self_check.reset_index(),
    "trust": lambda results: results.trust,
    "design": lambda results: results.audit.targets.reset_index(),
    "lanes": lambda results: results.audit.lanes.reset_index(),
    "left_out": lambda results: results.audit.left_out if len(results.audit.left_out) else None,
    "scores": lambda results: results.scores,
}


def tables(results: Results) -> dict[str, pd.DataFrame]:
    """Return the tables that these results have."""
    return {name: table for name, make in TABLES.items() if (table := make(results)) is not None}


def sheets(tables: dict[str, pd.DataFrame], fdr: float) -> dict[str, pd.DataFrame]:
    """Return the tables for reading, in which a long one has only each target's leading significant rows."""

    def is_long(name: str, table: pd.DataFrame) -> bool:
        return "qvalue" in table and (
            "gene" in name or ("signature" in table and len(table) > _SHEET_GENE_ROWS)
        )

    kept = {
        name: table
        for name, table in tables.items()
        if name not in ("pseudobulk_counts", "heterogeneity_cells", "cells")
    }
    return {name: _leading(table, fdr) if is_long(name, table) else table for name, table in kept.items()}


def _leading(genes: pd.DataFrame, fdr: float) -> pd.DataFrame:
    rank = _gene_lists(genes).cumcount()
    return genes.loc[rank[genes["qvalue"] <= fdr].nsmallest(_SHEET_GENE_ROWS).index.sort_values()]
