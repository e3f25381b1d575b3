"""Checksums of what a run reads and makes."""

from __future__ import annotations

import pickle
import secrets
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import joblib
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._rows import is_dask


def digest(value: Any) -> str:
    """Return a checksum of what a value holds, which does not depend on how a table or a matrix was made."""
    match value:
        case pd.DataFrame():
            value = [digest(value.index), *((name, digest(column)) for name, column in value.items())]
        case pd.Series() | pd.Index() if isinstance(value.dtype, pd.CategoricalDtype):
            value = value.array.categories.tolist(), value.array.codes
        case pd.Series() | pd.Index() | np.ndarray():
            value = np.ascontiguousarray(value)
        case sparse.csr_matrix():
            value = value.shape, value.data, value.indices.astype(np.int64), value.indptr.astype(np.int64)
        case _ if is_dataclass(value):
            value = [digest(getattr(value, field.name)) for field in fields(value)]
        case _ if is_dask(value):  # what it holds is not known until it is read
            return secrets.token_hex()
    try:
        return joblib.hash(value, hash_name="sha1")
    except (pickle.PicklingError, TypeError):  # such as an open file, which is then like nothing else
        return secrets.token_hex()


def of_outputs(stage: Mapping[str, Any], attributes: Mapping[str, Any], adata: AnnData | None) -> str:
    """Return a checksum of what a stage made, as it is now. It shows whether that was edited since."""
    values = {name: attributes[name] for name in stage["attributes"]}
    if (model := values.get("model")) is not None:
        values["model"] = [weights.cpu().numpy() for weights in model.module.state_dict().values()]
    for name in "all_genes", "all_by_group":  # these cannot be edited
        values.pop(name, None)
    slots = [getattr(adata, slot, {}).get(key) for slot, key in stage["slots"]]
    return digest([digest(value) for value in (*values.values(), *slots)])
