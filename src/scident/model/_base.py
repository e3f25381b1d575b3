"""What the two models share. The work is done by the functions of the files beside this one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import sparse as pydata_sparse
from anndata import AnnData
from lightning.pytorch import Callback
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass

from scident._counts import count_matrix
from scident._effects import Engine
from scident._frame import CellTypes
from scident._keys import BLOCKS
from scident._labels import Labels
from scident._screen import CellTable, FittedDesign
from scident._selection import Cells
from scident.module import ContrastiveModule
from scident.train import Hardware, Objective

from . import _hub, _outputs, _saving, _splits, _training
from ._fields import DESIGN_KEY, CountsField, DesignField
from ._identity import TRAINING, UNUSED, VALIDATION
from ._outputs import BATCH_SIZE, Decode
from ._reading import Reading


class ScreenModel(BaseModelClass):
    """A scvi-tools model of a perturbation screen. The methods that read cells share these arguments.

    adata
        Any cells with the model's genes, in any order; by default the data it was set up with.
    indices
        Positions, a boolean mask or cell names. Rows come back in the order asked.
    batch_size
        Cells computed at once, which bounds the memory used.
    seed
        Fixes the random draws. If ``None``, they come from torch's global generator.
    """

    module: ContrastiveModule
    objective: Objective
    seed: int
    history_: list[dict[str, float]] | None
    outcome_: dict[str, Any] | None = None
    splits_: Sequence[dict[str, Any]] = ()
    blocks: ClassVar[tuple[str, str]] = BLOCKS
    _seed_was_drawn: bool
    _held: Reading | None = None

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
        cls._register(adata, arguments, design, source_registry)

    @classmethod
    def _register(
        cls,
        adata: AnnData,
        arguments: dict[str, Any],
        design: FittedDesign,
        source_registry: dict | None = None,
    ) -> None:
        setup = cls._get_setup_method_args(cls=cls, adata=adata, **arguments)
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

    def train(
        self,
        max_epochs: int | None = None,
        *,
        max_steps: int | None = None,
        early_stopping: bool = True,
        indices: Cells = None,
        validation_size: float = 0.1,
        batch_size: int = 128,
        lr: float = 3e-3,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_interval: float = 30.0,
        accelerator: str = "auto",
        devices: int | Sequence[int] = 1,
        num_nodes: int = 1,
        mixed_precision: bool = False,
        enable_progress_bar: bool = True,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Train until the validation loss stalls with the constraints met. A second call trains on.

        It stops before it has seen every cell of a large screen if more cells no longer improve the fit.
        Afterwards ``history`` has a table for each recorded value, by step.
        A constraint that held-out cells do not meet, and a lack of salient signal, are warnings.

        Parameters
        ----------
        max_epochs, max_steps
            An upper limit, in passes over the largest group or in steps. By default 20,000 steps; with
            learned prior means, two passes if that is more.
        early_stopping
            If false, train up to the limit.
        indices
            The cells to train and validate on; by default all that have a label.
        validation_size
            Share of each label's cells to hold out.
        batch_size
            Cells of each group in a step, on each device.
        lr
            The base of the peak learning rates, of which each kind of weight takes a multiple.
        checkpoint, checkpoint_interval
            A file for the state of the run, which is written this many seconds apart, and at the end. If it
            exists, the run that it holds is finished, with the result that it would have had.
        accelerator
            ``"cpu"`` or ``"cuda"``. By default a CUDA GPU is used if there is one.
        devices, num_nodes
            How many devices to use on each machine, or a list of the GPUs' numbers, and how many machines.
            Several train by Lightning's DDP, which runs your whole script once for each.
        mixed_precision
            On a GPU, take the encoders' first product in bfloat16. All else stays in float32 or better.
        enable_progress_bar, callbacks
            As in Lightning, where an epoch is a round of 100 steps.
        """
        _training.train(
            self,
            max_epochs,
            max_steps=max_steps,
            early_stopping=early_stopping,
            indices=indices,
            validation_size=validation_size,
            batch_size=batch_size,
            lr=lr,
            checkpoint=checkpoint,
            checkpoint_interval=checkpoint_interval,
            accelerator=accelerator,
            devices=devices,
            num_nodes=num_nodes,
            mixed_precision=mixed_precision,
            progress=enable_progress_bar,
            callbacks=callbacks,
        )

    @property
    def history(self) -> dict[str, pd.DataFrame] | None:
        """A one-column table by step for each recorded value. A higher ELBO is better."""
        if self.history_ is None:
            return None
        table = pd.DataFrame(self.history_).set_index("step")
        return {name: table[[name]] for name in table}

    def was_trained_on(self, adata: AnnData | None = None, indices: Cells = None) -> np.ndarray:
        """Mark the cells that the frame or the weights were fitted to.

        Cells are recognised after their counts are edited, or their names, order or labels changed. A cell
        that cannot be told from a training cell is marked.
        """
        return _splits.was_trained_on(self, adata, indices)

    @property
    def train_indices(self) -> np.ndarray | None:
        """Where the training cells of the last call of :meth:`train` are in ``adata``, as it is now."""
        return _splits.positions(self, TRAINING, self.train_indices_)

    @property
    def validation_indices(self) -> np.ndarray | None:
        """Where the cells that the last call of :meth:`train` held out are in ``adata``, as it is now."""
        return _splits.positions(self, VALIDATION, self.validation_indices_)

    @property
    def test_indices(self) -> np.ndarray | None:
        """Where the other cells are in ``adata``."""
        return _splits.positions(self, UNUSED, self.test_indices_)

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        representation_kind: str = "salient",
        give_mean: bool = True,
        return_dist: bool = False,
        batch_size: int = BATCH_SIZE,
        seed: int | None = None,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return one block for each cell: posterior means, one draw, or ``(means, variances)``.

        The encoders see no label. So the salient value of a control is an estimate from its counts, near
        zero and not exactly zero, and shows how far noise alone moves a cell.
        """
        return _outputs.latent_representation(
            self,
            adata,
            indices,
            representation_kind=representation_kind,
            give_mean=give_mean,
            return_dist=return_dist,
            batch_size=batch_size,
            seed=seed,
        )

    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        gene_list: str | Sequence[str] | None = None,
        as_control: bool = False,
        transform_batch: Labels | None = None,
        library_size: float = 1.0,
        n_samples: int | None = None,
        return_mean: bool = True,
        batch_size: int = BATCH_SIZE,
        seed: int | None = None,
    ) -> pd.DataFrame | np.ndarray:
        """Return each cell's expected counts at one size factor, as cells by genes.

        A control is decoded with a salient latent of zero. Any other cell, labelled or not, has its own.

        Parameters
        ----------
        gene_list
            The genes to return, in this order.
        as_control
            Set every cell's salient latent to zero, which takes the perturbation out.
        transform_batch
            Decode in this batch, or average over these, in place of the cell's own.
        library_size
            The size factor. With the default size factors, 1 gives shares of the cell's counts.
        n_samples
            Posterior draws to decode. If ``None``, the posterior means are decoded.
        return_mean
            If false, return the draws as an array of samples by cells by genes.
        """
        return _outputs.normalized_expression(
            self,
            adata,
            indices,
            gene_list=gene_list,
            as_control=as_control,
            transform_batch=transform_batch,
            library_size=library_size,
            n_samples=n_samples,
            return_mean=return_mean,
            batch_size=batch_size,
            seed=seed,
        )

    def get_elbo(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        return_mean: bool = True,
        batch_size: int = BATCH_SIZE,
        seed: int | None = None,
    ) -> float | np.ndarray:
        """Return the evidence lower bound, as a mean or for each cell. Higher is better.

        Controls have the controls' bound, and all other cells the perturbed cells'. Both carry the full
        KL terms and no penalty, whatever the training objective.
        """
        values = -_outputs.cell_losses(self, adata, indices, batch_size, seed).sum(axis=1)
        return float(values.mean()) if return_mean else values

    def get_reconstruction_error(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        return_mean: bool = True,
        batch_size: int = BATCH_SIZE,
        seed: int | None = None,
    ) -> dict[str, float | np.ndarray]:
        """Return the negative log likelihood under the key ``"reconstruction_loss"``, as scvi-tools does."""
        values = _outputs.cell_losses(self, adata, indices, batch_size, seed)[:, 0]
        return {"reconstruction_loss": float(values.mean()) if return_mean else values}

    def posterior_predictive_sample(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        n_samples: int = 1,
        gene_list: str | Sequence[str] | None = None,
        batch_size: int = BATCH_SIZE,
        seed: int | None = None,
    ) -> pydata_sparse.GCXS:
        """Draw new counts for each cell: sparse cells by genes, and by samples if there are several."""
        return _outputs.posterior_predictive_sample(
            self, adata, indices, n_samples=n_samples, gene_list=gene_list, batch_size=batch_size, seed=seed
        )

    def get_decoder(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        gene_list: str | Sequence[str] | None = None,
    ) -> Decode:
        """Return ``decode(background, salient, cells)``: expected counts at median depth for any latents.

        Each row of the two blocks takes the batch and covariates of its entry in ``cells``, which are
        positions among ``indices``.
        """
        return _outputs.decoder(self, adata, indices, gene_list=gene_list)

    def save(
        self,
        dir_path: str | os.PathLike[str],
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        save_kwargs: dict[str, Any] | None = None,
        legacy_mudata_format: bool = False,
        datamodule: None = None,
        **anndata_write_kwargs: Any,
    ) -> None:
        """Write the model to a folder, as tensors and plain data. If that fails, what was there stays whole.

        The arguments are those of scvi-tools; ``legacy_mudata_format`` and ``datamodule`` do not apply.
        ``overwrite=True`` also removes an ``adata.h5ad`` that was saved with the earlier model, unless this
        one reads its counts from that file.
        """
        _saving.save(
            self,
            _saving.saved_files(dir_path, prefix),
            overwrite=overwrite,
            save_anndata=save_anndata,
            torch_options=save_kwargs or {},
            anndata_options=anndata_write_kwargs,
        )

    @classmethod
    def load(
        cls,
        dir_path: str | os.PathLike[str],
        adata: AnnData | Literal[False] | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
        backup_url: str | None = None,
        datamodule: None = None,
        allowed_classes_names_list: list[str] | None = None,
    ) -> Self:
        """Read a saved model, with ``adata``, with the data saved with it, or with none. No code is run.

        ``adata`` is matched to the model by gene name, and ``False`` leaves saved data unread. The other
        arguments are those of scvi-tools; ``backup_url`` and ``datamodule`` do not apply.
        """
        kind = Hardware(accelerator, 1, 1).arguments()["accelerator"]
        files = _saving.saved_files(dir_path, prefix)
        model = _saving.load(cls, files, adata, allowed_classes_names_list or [])
        model.to_device(kind if kind == "cpu" or device == "auto" else f"cuda:{device}")
        return model

    @staticmethod
    def load_registry(dir_path: str | os.PathLike[str], prefix: str | None = None) -> dict:
        """Return scvi-tools' registry of a saved model. No code is run."""
        file, _ = _saving.saved_files(dir_path, prefix)
        return _saving.read(file)["attr_dict"]["registry_"]

    @staticmethod
    def view_setup_args(dir_path: str | os.PathLike[str], prefix: str | None = None) -> None:
        """Print the arguments that a saved model was set up with. No code is run."""
        AnnDataManager.view_setup_method_args(ScreenModel.load_registry(dir_path, prefix))

    @classmethod
    def convert_legacy_save(cls, *_: Any, **__: Any) -> None:
        """Refuse: the inherited method unpickles a layout that no scident model has."""
        raise NotImplementedError("A scident model needs no conversion. Open it with load().")

    def save_for_hub(
        self, dir_path: str | os.PathLike[str], *, description: str, license: str, overwrite: bool = False
    ) -> None:
        """Write the model, its card and its metadata, and no cell, as a folder for ``scvi.hub.HubModel``.

        :meth:`load` opens it too. Nothing is uploaded. This needs the ``huggingface_hub`` package.

        Parameters
        ----------
        dir_path
            The folder.
        description
            What was screened, as plain text.
        license
            The hub's name for the model's licence, such as ``"cc-by-4.0"``.
        overwrite
            Replace the files of an earlier model.
        """
        _hub.save_for_hub(self, dir_path, description=description, license=license, overwrite=overwrite)

    def _data(self, adata: AnnData | None) -> AnnData:
        if adata is None and self.adata is None:
            raise ValueError("The model was loaded without its data. Pass adata, here or to load().")
        adata = self.adata if adata is None else adata
        count_matrix(adata, self.design.layer)
        return adata

    def _reading(self, adata: AnnData) -> Reading:
        """Return the reading that :meth:`_holding` keeps of these cells, or a new one."""
        if self._held is not None and self._held.adata is adata:
            return self._held
        return Reading(self, self._data(adata))

    @contextmanager
    def _holding(self, adata: AnnData, engine: Engine) -> Iterator[None]:
        """Read, test and embed these cells only once in the block. Neither they nor the model may change."""
        self._held = Reading(self, adata, engine)
        try:
            yield
        finally:
            self._held = None

    def _outcome(self) -> dict[str, Any]:
        if self.outcome_ is None:
            raise RuntimeError("The model is not trained. Call model.train() first.")
        return self.outcome_

    def _rebuild(self, design: FittedDesign, **changes: Any) -> None:
        """Make this untrained model anew, with another design. The cells keep their own setup."""
        adata = self._data(None)
        before = self._get_most_recent_anndata_manager(adata)
        seed_was_drawn = self._seed_was_drawn
        settings = self.init_params_["non_kwargs"] | self.init_params_["kwargs"].get("objective", {})
        self._register(adata, self.registry_["setup_args"], design)
        self.__init__(adata, **settings | changes)  # type: ignore[misc]
        self._seed_was_drawn = seed_was_drawn
        if before is not None:
            self.register_manager(before)

    def _plan(
        self, cells: CellTable, training: np.ndarray, types: Callable[[], CellTypes], of_format_1: bool
    ) -> None:
        """Settle what the training cells decide: the model's genes, and the sizes of its blocks."""

    def _start(self, cells: CellTable, training: np.ndarray) -> None:
        """Prepare for the first step."""

    def _alignment(self, cells: CellTable, rows: np.ndarray, types: Callable[[], CellTypes]) -> np.ndarray:
        """Return each cell's stratum and group, within which backgrounds are aligned. -1 leaves it out."""
        return np.zeros((len(cells.size), 2), int)

    def _needs_prior_at_once(self) -> bool:
        """Say whether to do without the warm-up of the KL terms."""
        return False

    def _assess(self, cells: CellTable, training: np.ndarray, validation: np.ndarray) -> dict[str, Any]:
        """Return what else to record of the fit."""
        return {}

    def _concerns(self) -> list[str]:
        """Return what to warn of after training."""
        raise NotImplementedError


def registered_design(registry: dict) -> FittedDesign:
    return FittedDesign.from_state(registry["field_registries"][DESIGN_KEY]["state_registry"])
