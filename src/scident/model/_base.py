"""Registration, saving and loading."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from anndata import AnnData
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass

from scident._counts import count_matrix
from scident._files import staged
from scident._keys import FEW_CELLS, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._screen import FittedDesign

from ._fields import DESIGN_KEY, CountsField, DesignField

FORMAT_VERSION = 2
_FORMAT_KEY = "scident_format_version"


class ScreenModel(BaseModelClass):
    """A scvi-tools model of a perturbation screen."""

    @classmethod
    def _enrol(
        cls,
        adata: AnnData,
        arguments: dict[str, Any],
        design: FittedDesign,
        source_registry: dict | None = None,
    ) -> None:
        """Give scvi-tools a manager for these cells."""
        # Assigning uns detaches a view from its parent. Dropping the id that copies inherit keeps this
        # setup from replacing the original's.
        adata.uns = {key: value for key, value in adata.uns.items() if key != "_scvi_uuid"}
        setup = cls._get_setup_method_args(cls=cls, adata=adata, **arguments) | {_FORMAT_KEY: FORMAT_VERSION}
        manager = AnnDataManager([CountsField(design), DesignField(design)], setup)
        manager.register_fields(adata, source_registry)
        cls.register_manager(manager)

    @property
    def design(self) -> FittedDesign:
        """The model's :class:`scident.Design`, with the ``genes`` and ``labels`` that it was set up with."""
        return registered_design(self.registry_)

    def get_var_names(self, legacy_mudata_format: bool = False) -> np.ndarray:
        """Return the model's genes, in the order of its outputs."""
        return np.array(self.design.genes, dtype=object)

    def view_registry(self, hide_state_registries: bool = False) -> None:
        """Print the setup. The inherited method reads an attribute that no model has."""
        self.view_anndata_setup(hide_state_registries=hide_state_registries)

    def _data(self, adata: AnnData | None) -> AnnData:
        if adata is None and self.adata is None:
            raise ValueError("The model was loaded without its data. Pass adata, here or to load().")
        adata = self.adata if adata is None else adata
        count_matrix(adata, self.design.layer)
        return adata

    def save(
        self,
        dir_path: str | os.PathLike[str],
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the model to a folder. If that fails, whatever was there stays whole.

        The arguments are those of scvi-tools. The file is a pickle, so load only models that you trust.
        """
        folder = Path(dir_path).expanduser()
        names = ["model.pt", "adata.h5ad"] if save_anndata else ["model.pt"]
        for path in (folder / f"{prefix or ''}{name}" for name in names):
            if path.exists() and not overwrite:
                raise FileExistsError(f"{path} exists. Pass overwrite=True, or choose another folder.")
        if save_anndata:
            self._data(None)
        self.registry_[_FORMAT_KEY] = FORMAT_VERSION
        with staged(folder) as scratch:
            super().save(str(scratch), prefix, True, save_anndata, **kwargs)

    @classmethod
    def load(
        cls, dir_path: str | os.PathLike[str], adata: AnnData | Literal[False] | None = None, **kwargs: Any
    ) -> Self:
        """Read a saved model, with ``adata``, with the data saved beside it, or with none.

        ``adata`` is matched to the model by gene name, and ``False`` leaves saved data unread. The other
        arguments are those of scvi-tools.
        """
        folder, prefix = Path(dir_path).expanduser(), kwargs.get("prefix")
        if not (file := folder / f"{prefix or ''}model.pt").is_file():
            raise FileNotFoundError(f"There is no {file}. Pass the folder that was given to save().")
        version = cls.load_registry(str(folder), prefix).get(_FORMAT_KEY)
        if version is None:
            raise ValueError(f"{file} was not saved by scident. Load it with the class that saved it.")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{file} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade scident."
            )
        with warnings.catch_warnings():
            # Genes are matched by name, and every method takes its own adata.
            warnings.filterwarnings(
                "ignore", "`var_names` for the loaded|Save path contains no saved anndata"
            )
            model = super().load(str(folder), adata, **kwargs)
        state = model.registry_["field_registries"][DESIGN_KEY]["state_registry"]
        if version == 1 and model.outcome_ is not None and state["control"]:
            model.outcome_["perturbations"] = _label_table_of_format_1(state)
        return model


def _label_table_of_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the labels' sizes and the confounded ones, and no status."""
    status = {label: FEW_CELLS if n < MIN_TARGET_CELLS else OK for label, n in state["labels"].items()}
    status |= dict.fromkeys(state["confounded"], NOT_ESTIMABLE) | dict.fromkeys(state["control"], "control")
    return {"n_cells": state["labels"], "status": status}


def registered_design(registry: dict) -> FittedDesign:
    return FittedDesign.from_state(registry["field_registries"][DESIGN_KEY]["state_registry"])
