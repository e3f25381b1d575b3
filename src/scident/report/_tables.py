"""The tables of a run. Each becomes a CSV file and a sheet of the workbook."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from ._results import Results

# A spreadsheet opens about a million rows. The workbook is for reading, and takes fewer.
_CSV_GENE_ROWS = 1_000_000
_SHEET_GENE_ROWS = 50_000


def _genes(results: Results) -> pd.DataFrame:
    """Return the significant rows, and as many of each target's best as fit."""
    rank = results.genes.groupby("perturbation", observed=True).cumcount()
    room = max(_CSV_GENE_ROWS // len(results.audit.targets), 1)
    return results.genes[(results.genes["qvalue"] <= results.fdr) | (rank < room)]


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
    return None if found is None else found.targets.assign(cluster=found.clusters).reset_index()


def _programmes(results: Results) -> pd.DataFrame | None:
    return None if (table := results.overview()) is None else table.reset_index()


# To add a table, add a line. The index is not written, and None means that these results lack the table.
TABLES: dict[str, Callable[[Results], pd.DataFrame | None]] = {
    "hits": lambda results: results.hits.reset_index(),
    "genes": _genes,
    "guides": _guides,
    "targets": lambda results: None if results.guides is None else results.guides.targets.reset_index(),
    "proteins": lambda results: results.proteins,
    "responders": lambda results: results.responders.targets.reset_index(),
    "programmes": _programmes,
    "programme_genes": _programme_genes,
    "programme_targets": _programme_targets,
    "programme_activities": lambda results: results.programmes and results.programmes.activities,
    "programme_pathways": lambda results: results.programme_pathways,
    "target_pathways": lambda results: results.target_pathways,
    "comparison": lambda results: None if results.comparison is None else results.comparison.matches,
    "interactions": lambda results: results.interactions.reset_index(),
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
    """Return the tables with only each target's leading significant genes."""
    genes = tables["genes"]
    rank = genes.groupby("perturbation", observed=True).cumcount()
    leading = rank[genes["qvalue"] <= fdr].nsmallest(_SHEET_GENE_ROWS).index.sort_values()
    return tables | {"genes": genes.loc[leading]}
