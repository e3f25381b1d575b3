"""The design as fields of scvi-tools' registry, which is what gets saved and shown."""

from __future__ import annotations

from typing import Any

import rich.pretty  # scvi-tools prints its registry with this, and does not import it
import rich.table
from anndata import AnnData
from rich.text import Text
from scvi import REGISTRY_KEYS
from scvi.data.fields import BaseAnnDataField, LayerField

from scident._arguments import listing
from scident._screen import FittedDesign

DESIGN_KEY = REGISTRY_KEYS.LABELS_KEY


class CountsField(LayerField):
    """The counts, left as they are stored. Another AnnData may hold the genes in any order, and more."""

    def __init__(self, design: FittedDesign):
        super().__init__(REGISTRY_KEYS.X_KEY, design.layer, is_count_data=False, correct_data_format=False)
        self._design = design

    def transfer_field(self, state_registry: dict, adata_target: AnnData, **kwargs: Any) -> dict:
        """Keep the model's genes, which the new data must have."""
        self._design.columns(adata_target)
        return {**state_registry, self.N_OBS_KEY: adata_target.n_obs}


class DesignField(BaseAnnDataField):
    """The perturbation column. Its state is the whole design, and nothing is written to ``obs``."""

    registry_key = DESIGN_KEY
    attr_name = "obs"
    attr_key = ""
    is_empty = False

    def __init__(self, design: FittedDesign):
        self._design = design
        self.attr_key = design.perturbation_key

    def validate_field(self, adata: AnnData) -> None:
        """Do nothing: the design checks the data each time it reads them."""

    def register_field(self, adata: AnnData) -> dict:
        """Return the design as plain data."""
        return self._design.to_state()

    def transfer_field(self, state_registry: dict, adata_target: AnnData, **kwargs: Any) -> dict:
        """Keep the design of the training data."""
        return state_registry

    def get_summary_stats(self, state_registry: dict) -> dict:
        """Count the labels and batches."""
        design = self._design
        n_batch = 1 if design.batch_key is None else len(design.levels[design.batch_key])
        return {"n_labels": len(design.labels), "n_batch": n_batch}

    def view_state_registry(self, state_registry: dict) -> rich.table.Table:
        """Tabulate the levels."""
        design = self._design
        table = rich.table.Table("Column", "Levels", title="Design")
        for name, levels in [
            ("control", design.control),
            ("perturbed", design.perturbations),
            *design.levels.items(),
        ]:
            table.add_row(Text(str(name)), Text(listing(levels)))
        return table
