"""The table of genes in the form that scanpy's plots read."""

from __future__ import annotations

import numpy as np
import pandas as pd

from scident._keys import OK
from scident._screen import Design

# scanpy's slot has a field for each group, and an h5ad file has 64 kB for the fields' names and types.
_SLOT_BYTES = 60_000
_FIELD_BYTES = 80
_SLOT_TARGETS = 200
_SLOT_GENES = 100
_SLOT_FIELDS = {
    "names": "gene",
    "scores": "score",
    "logfoldchanges": "log2_fold_change",
    "pvals": "pvalue",
    "pvals_adj": "qvalue",
}


def scanpy_slot(table: pd.DataFrame, design: Design) -> dict[str, object] | None:
    """Return the slot for a table of ``tl.genes``, or ``None`` if nothing was tested."""
    top = table[table["status"] == OK].groupby("perturbation", observed=True).head(_SLOT_GENES)
    if not len(top):
        return None
    # scanpy looks the genes up in var_names.
    top = top.assign(gene=top.get("gene_id", top["gene"]))
    groups = top.groupby("perturbation", observed=True)
    strength = groups["score"].agg(lambda score: np.square(score).sum())
    labels = strength.nlargest(_SLOT_TARGETS).index
    room = np.cumsum([len(label.encode()) + _FIELD_BYTES for label in labels]) <= _SLOT_BYTES
    labels = labels[room].sort_values()
    tables = [groups.get_group(label).sort_values("score", ascending=False) for label in labels]
    parameters = {
        "groupby": design.perturbation_key,
        "reference": design.control[0],
        "method": "scident",
        "use_raw": False,
        "corr_method": "benjamini-hochberg",
    }
    return {"params": parameters} | {
        field: np.rec.fromarrays(
            [table[column].to_numpy() for table in tables],
            dtype=[(label, object if column == "gene" else float) for label in labels],
        )
        for field, column in _SLOT_FIELDS.items()
    }
