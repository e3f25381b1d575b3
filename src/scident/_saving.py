"""Fitted estimators as plain data on disk."""

from __future__ import annotations

import io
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
        content = Path(path).expanduser().read_bytes()
        try:
            header, arrays = _unpack(content)
        except Exception as error:  # zipfile and numpy have many kinds for damaged bytes
            raise ValueError(
                f"{path} is damaged, or was not saved by a scident estimator. Copy or save it again."
            ) from error
        if header["class"] != cls.__name__:
            raise ValueError(f"{path} holds a {header['class']}. Load it with that class.")
        if header["format_version"] > _FORMAT_VERSION:
            raise ValueError(f"{path} has format {header['format_version']}, which needs a newer scident.")
        estimator = cls(**header["params"])
        for name, values in arrays.items():
            values = values.astype(object) if values.dtype.kind == "U" else values
            setattr(estimator, name, values if values.ndim else values.item())
        return estimator


def _unpack(content: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a file's header and arrays, after checking every checksum."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        # A damaged list of members can hide the later ones in a comment, which numpy never writes.
        if archive.testzip() or any(member.comment for member in archive.infolist()):
            raise zipfile.BadZipFile("A member is damaged.")
    with np.load(io.BytesIO(content), allow_pickle=False) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").item())
    return {key: header[key] for key in ("class", "format_version", "params")}, arrays


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return dict(zip(map(str, value.index), value.to_numpy().tolist(), strict=True))
    return value.tolist()
