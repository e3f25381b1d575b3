"""A model as a folder: scvi-tools' layout, holding only tensors and plain data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import anndata
import h5py
import numpy as np
import torch
from anndata import AnnData

from scident._files import staged
from scident.io import backing_files, write_h5ad
from scident.train import UnreadableError, pack, unpack

from . import _format_1

if TYPE_CHECKING:
    from ._base import ScreenModel

Model = TypeVar("Model", bound="ScreenModel")

_FORMAT_KEY = "scident_format_version"
_FORMAT_VERSION = 2


def saved_files(folder: str | os.PathLike[str], prefix: str | None) -> tuple[Path, Path]:
    """Return the paths of the model and of its data."""
    path = Path(folder).expanduser()
    return path / f"{prefix or ''}model.pt", path / f"{prefix or ''}adata.h5ad"


def save(
    model: ScreenModel,
    files: tuple[Path, Path],
    *,
    overwrite: bool,
    save_anndata: bool,
    torch_options: dict[str, Any],
    anndata_options: dict[str, Any],
) -> None:
    """Write the model, and its data if asked. Data that were saved with an earlier model are removed."""
    file, data_file = files
    for path in files if save_anndata else [file]:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Pass overwrite=True, or choose another folder.")
    with_anndata = save_anndata or _is_backed_by(model, data_file)
    stale = not with_anndata and _were_saved_together(file, data_file)
    packed = _packed(model, with_anndata, torch_options)
    with staged(file.parent) as scratch:
        if save_anndata:
            write_h5ad(model._data(None), scratch / data_file.name, **anndata_options)
        (scratch / file.name).write_bytes(packed)
    if stale:
        data_file.unlink()


def read(file: Path) -> dict[str, Any]:
    """Return what a model's file holds, in the present format. No code in the file is run."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no {file}. Pass the folder that was given to save().")
    try:
        content = unpack(file.read_bytes(), _format_1.STAND_INS)
    except UnreadableError as error:
        raise ValueError(f"{file} cannot be loaded: {error}. Get a whole copy of a scident model.") from error
    try:
        version = content["attr_dict"]["registry_"][_FORMAT_KEY]
    except (LookupError, TypeError):
        raise ValueError(f"{file} was not saved by scident. Load it with the class that saved it.") from None
    if version > _FORMAT_VERSION:
        raise ValueError(
            f"{file} has format {version}; this release reads up to {_FORMAT_VERSION}. Upgrade scident."
        )
    if version == 1:
        return _format_1.upgrade(content)
    return content | {"attr_dict": _with_arrays(content["attr_dict"])}


def load(
    cls: type[Model],
    files: tuple[Path, Path],
    adata: AnnData | Literal[False] | None,
    other_classes: list[str],
) -> Model:
    """Rebuild a model on the CPU. scvi-tools' own loader would unpickle the file without restriction."""
    file, data_file = files
    content = read(file)
    attributes = content["attr_dict"]
    registry = attributes.pop("registry_")
    if registry["model_name"] not in [cls.__name__, *other_classes]:
        raise ValueError(f"{file} holds a {registry['model_name']}. Load it with that class.")
    if adata is None and content["with_anndata"] is not False and data_file.exists():
        adata = _read_data(data_file)
    cells = adata or None  # a hub folder has an AnnData of no cells
    if cells is not None:
        cls.setup_anndata(cells, source_registry=registry, **registry["setup_args"])
    parameters = attributes.pop("init_params_")
    model = cls(
        cells, registry=registry, **parameters["non_kwargs"], **parameters["kwargs"].get("objective", {})
    )
    for name, value in _saved_attributes(attributes).items():
        setattr(model, name, value)
    model.module.load_state_dict(content["model_state_dict"])
    model.module.eval()
    return model


def _packed(model: ScreenModel, with_anndata: bool, options: dict[str, Any]) -> bytes:
    attributes = _plain(_saved_attributes(vars(model)))
    attributes["registry_"][_FORMAT_KEY] = _FORMAT_VERSION
    content = {
        "model_state_dict": model.module.state_dict(),
        "var_names": model.design.genes,
        "attr_dict": attributes,
        "with_anndata": with_anndata,
    }
    packed = pack(_plain(content), **options)
    try:
        unpack(packed)
    except UnreadableError as error:
        raise ValueError(
            "The model would not load again. Leave save_kwargs out, and keep only plain data in any "
            "attribute of your own whose name ends in an underscore."
        ) from error
    return packed


def _saved_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Keep those that end in one underscore, as scvi-tools does."""
    return {name: value for name, value in attributes.items() if name[-1] == "_" and name[0] != "_"}


def _plain(value: Any) -> Any:
    """Replace what torch's restricted reader refuses: NumPy's types, and subclasses of dict."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item) for item in value)
    if isinstance(value, np.ndarray):
        return torch.tensor(value) if value.dtype.kind in "biuf" else _plain(value.tolist())
    return value.item() if isinstance(value, np.generic) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_arrays(item) for item in value]
    return value.numpy() if isinstance(value, torch.Tensor) else value


def _read_data(file: Path) -> AnnData:
    try:
        return anndata.read_h5ad(file)
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(
            f"{file} cannot be read: it is cut short or damaged. Pass the cells as adata, or adata=False."
        ) from error


def _is_backed_by(model: ScreenModel, file: Path) -> bool:
    """Say whether the model reads its cells from this very file."""
    return model.adata is not None and file.resolve() in map(Path.resolve, backing_files(model.adata))


def _were_saved_together(file: Path, data_file: Path) -> bool:
    """Tell a model's saved data from a file of the user's that has the same name."""
    try:
        with h5py.File(data_file) as data:
            return "uns/_scvi_uuid" in data and read(file)["with_anndata"] is True
    except (OSError, ValueError):
        return False
