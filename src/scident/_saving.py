"""Fitted estimators as plain data on disk."""

from __future__ import annotations

import json
import os
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from scident._files import new_file

_FORMAT_VERSION = 1


class SavedEstimator(BaseEstimator):
    """An estimator whose fitted attributes are arrays, numbers and text."""

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the estimator as an npz file. If that fails, whatever was there stays whole."""
        check_is_fitted(self)
        fitted = {name: np.asarray(value) for name, value in vars(self).items() if name.endswith("_")}
        arrays: dict[str, Any] = {
            name: x.astype(str) if x.dtype == object else x for name, x in fitted.items()
        }
        header = {
            "class": type(self).__name__,
            "format_version": _FORMAT_VERSION,
            "params": self.get_params(),
        }
        with new_file(path, overwrite) as file, file.open("wb") as stream:
            np.savez(stream, header=json.dumps(header, default=_plain), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what :meth:`save` wrote. No code is run, so it is safe to take a file from anyone."""
        try:
            with np.load(Path(path).expanduser(), allow_pickle=False) as file:
                arrays = dict(file)
            header = json.loads(arrays.pop("header").item())
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} was not saved by a scident estimator: {error}") from error
        if header["class"] != cls.__name__:
            raise ValueError(f"{path} holds a {header['class']}. Load it with that class.")
        if header["format_version"] > _FORMAT_VERSION:
            raise ValueError(f"{path} has format {header['format_version']}, which needs a newer scident.")
        estimator = cls(**header["params"])
        for name, values in arrays.items():
            values = values.astype(object) if values.dtype.kind == "U" else values
            setattr(estimator, name, values if values.ndim else values.item())
        return estimator


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return dict(zip(map(str, value.index), value.to_numpy().tolist(), strict=True))
    return value.tolist()
