"""The table of genes in the form that scanpy's plots read."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._features import gene_mask
from scident._keys import OK
from scident._screen import Screen

# scanpy's slot has a field for each group, and an h5ad file has 64 kB for the fields' names and types.
_SLOT_BYTES = 60_000
_FIELD_BYTES = 80
_SLOT_TARGETS = 200
# It also wants every gene in every field. Each such entry takes about 70 bytes of a file.
_SLOT_ENTRIES = 2_000_000
# The column behind each field, and its value where there is no test. scanpy would draw a missing one as 1.
_SLOT_VALUES = {
    "scores": ("score", 0.0),
    "logfoldchanges": ("log2_fold_change", 0.0),
    "pvals": ("pvalue", 1.0),
    "pvals_adj": ("qvalue", 1.0),
}


def write_scanpy_slot(
    adata: AnnData, key: str, table: pd.DataFrame | None, screen: Screen, reference: str | None = None
) -> None:
    """Replace ``uns[key]`` by a table of ``tl.genes``, in the layout of scanpy's ``rank_genes_groups``.

    scanpy's plots need a value for every gene in every category of a column of ``obs``. So the slot has all
    genes of the strongest targets and of the controls, and ``obs[f"{key}_group"]`` labels just their cells.
    With no table, or no tested target, an earlier slot is only removed.
    """
    column = f"{key}_group"
    adata.uns = {
        name: value for name, value in adata.uns.items() if name not in (key, f"dendrogram_{column}")
    }
    if column in adata.obs:
        adata.obs = adata.obs.drop(columns=column)
    if table is None or not len(targets := _strongest(table, adata.n_vars)):
        return
    control = reference or screen.design.control[0]
    labels = pd.Index([*targets, control])
    part = table[table["perturbation"].isin(targets)]
    row = labels.get_indexer(part["perturbation"])
    gene = np.flatnonzero(gene_mask(adata))[screen.genes.get_indexer(part["gene"])]
    values = {}
    for field, (name, untested) in _SLOT_VALUES.items():
        values[field] = np.full((len(labels), adata.n_vars), untested)
        values[field][row, gene] = part[name].fillna(untested)
    # scanpy shows each group's first genes. Those of the controls are the ones that fall most in a target.
    scores = values["scores"]
    order = np.argsort(np.vstack([-scores[:-1], scores.min(axis=0)]), axis=1, kind="stable")
    fields = {field: np.take_along_axis(matrix, order, axis=1) for field, matrix in values.items()}
    fields["names"] = adata.var_names.to_numpy(object)[order]
    parameters = {
        "groupby": column,
        "reference": control,
        "method": "scident",
        "use_raw": False,
        "corr_method": "benjamini-hochberg",
    }
    adata.uns[key] = {"params": parameters} | {
        field: np.rec.fromarrays(list(matrix), dtype=[(label, matrix.dtype) for label in labels])
        for field, matrix in fields.items()
    }
    adata.obs = adata.obs.assign(**{column: _cell_groups(screen, labels)})


def _strongest(table: pd.DataFrame, n_genes: int) -> pd.Index:
    """Return, by name, as many of the targets with the most evidence as there is room for."""
    squares = np.square(table["score"].where(table["status"] == OK))
    strength = squares.groupby(table["perturbation"], observed=True).sum(min_count=1).dropna()
    labels = strength.nlargest(np.clip(_SLOT_ENTRIES // n_genes, 1, _SLOT_TARGETS)).index.astype(object)
    has_room = np.cumsum([len(label.encode()) + _FIELD_BYTES for label in labels]) <= _SLOT_BYTES
    return labels[has_room].sort_values()


def _cell_groups(screen: Screen, labels: pd.Index) -> pd.Categorical:
    """Label the cells that carry just one of the slot's targets, and the reference, which comes last."""
    carried = screen.assignment[:, screen.targets.get_indexer(labels[:-1])]
    n_carried = carried.getnnz(axis=1)
    alone = np.where(n_carried == 1, carried @ np.arange(len(labels) - 1), -1)
    codes = np.full(len(screen.labels), -1)
    is_reference = screen.reference
    if labels[-1] in screen.targets:
        is_reference = screen.assignment @ (screen.targets == labels[-1]) > 0
    codes[screen.rows] = np.where(is_reference & (n_carried == 0), len(labels) - 1, alone)
    return pd.Categorical.from_codes(codes, labels).remove_unused_categories()
