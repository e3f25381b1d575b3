"""Guides and antibodies in a matrix that gives no types of features, such as a two-column features.tsv."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from scident._arguments import listing
from scident._features import ANTIBODY, GENES, GUIDE, of_type

from ._label_table import LabelTable
from ._modalities import TARGET_COLUMNS

# Any other column may name genes, as gene_id does.
_NAMING_COLUMN = re.compile(r"(guide|s?grna|feature|protospacer|spacer)?s?[ _.]?(ids?|names?)?", re.I)


def listed_types(var: pd.DataFrame, table: LabelTable, notes: list[str]) -> np.ndarray:
    """Return each feature's type. Those that a table of guides or a feature reference lists are no genes."""
    rows = table.rows
    spellings = [pd.Series(var.get("gene_ids", var.index).to_numpy(object))]
    if "id" in rows and of_type(rows, GUIDE, ANTIBODY).any():
        # Only the ids of a feature reference are safe: it names antibodies as their genes.
        kinds = rows.filter(like="feature_type").iloc[:, 0]
        columns = ["id"]
    else:
        kinds = pd.Series(GUIDE, rows.index)
        columns = list(filter(_NAMING_COLUMN.fullmatch, rows.columns.drop(table.key, errors="ignore")))
        spellings.append(pd.Series(var.index.to_numpy(object)))
    targets = set(rows[rows.columns.intersection([table.key, *TARGET_COLUMNS])].to_numpy().ravel())
    types = np.full(len(var), GENES, object)
    for column in columns:
        kind_of = dict(zip(rows[column], kinds, strict=True))
        for names in spellings:
            # Of a gene and a feature with one name, the gene comes first.
            is_gene = names.duplicated(keep="last") | (names.isin(targets) & ~names.duplicated())
            listed = names.isin(kind_of) & names.ne("") & ~is_gene
            types[listed] = names[listed].map(kind_of)
    if len(found := var.index[types != GENES]):
        notes.append(f"These features are no genes, since {table.path.name} lists them: {listing(found, 3)}.")
    return types
