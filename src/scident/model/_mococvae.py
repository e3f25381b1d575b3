"""The contrastive count model: its options and its training."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from lightning.pytorch import Callback
from numpy.typing import ArrayLike

from scident._checks import (
    Cells,
    cell_positions,
    gene_positions,
    listing,
    require_choice,
    require_fraction,
    require_positive,
    require_whole,
)
from scident.module import ContrastiveModule
from scident.nn import GeneLikelihood
from scident.stats import MIN_CELLS
from scident.train import (
    ROUND,
    VARIANTS,
    CellTable,
    Objective,
    Schedule,
    TrainingBatches,
    TrainingPlan,
    fit,
    seeded,
    stratified_split,
    validation_batches,
)

from ._design import require_groups
from ._outputs import Outputs
from ._report import FitReport, count_active_axes

_MAX_STEPS = 20_000
_FEW_CELLS = 10


class MOCOcVAE(Outputs):
    """Split cells into a background latent, shared with controls, and a salient one that perturbations add.

    This is the multi-objective, constrained contrastive VAE of Lopez et al. 2024, by default with a
    further constraint that aligns the backgrounds of the two groups.

    Parameters
    ----------
    adata
        A screen registered with :meth:`setup_anndata`.
    n_background_latent, n_salient_latent
        Sizes of the two blocks.
    variant
        A key of :data:`VARIANTS`: ``"default"``, the original ``"cVAE"``, or the paper's ``"SO-cVAE"``,
        ``"MO-cVAE"``, ``"U-cVAE"``, ``"SO-CO-cVAE"`` or ``"MO-CO-cVAE"``.
    gene_likelihood
        ``"nb"`` or ``"poisson"``.
    nb_shape
        Fixes the negative binomial shape, as the identifiability proof assumes: one number, one per gene,
        or a Series by gene name. By default it is learned.
    n_hidden, n_layers
        Width and number of the hidden layers. The background encoder has one layer more, and the decoder is
        no wider than the genes.
    seed
        Fixes the starting weights, the split and training. If ``None``, it is drawn from torch's global
        generator, which ``scvi.settings.seed`` sets.
    registry
        Passed by :meth:`load`.
    **objective
        Fields of :class:`Objective`, such as ``weighting`` and ``independence``. They override the variant's.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> MOCOcVAE.setup_anndata(adata, perturbation_key="perturbation", control="control")
    >>> model = MOCOcVAE(adata, n_salient_latent=4, seed=0)
    >>> model.train(enable_progress_bar=False)
    >>> model.get_latent_representation(representation_kind="salient").shape
    (1000, 4)
    """

    def __init__(
        self,
        adata: AnnData | None,
        *,
        n_background_latent: int = 10,
        n_salient_latent: int = 10,
        variant: str = "default",
        gene_likelihood: GeneLikelihood = "nb",
        nb_shape: ArrayLike | None = None,
        n_hidden: int = 128,
        n_layers: int = 1,
        seed: int | None = None,
        registry: dict | None = None,
        **objective: Any,
    ):
        super().__init__(adata, registry)
        design = self.design
        require_choice("gene_likelihood", gene_likelihood, get_args(GeneLikelihood))
        sizes = {
            "n_background_latent": n_background_latent,
            "n_salient_latent": n_salient_latent,
            "n_hidden": n_hidden,
            "n_layers": n_layers,
        }
        require_whole(1, **sizes)
        if n_background_latent + n_salient_latent > min(n_hidden, len(design.genes)):
            raise ValueError(
                f"The two blocks have {n_background_latent + n_salient_latent} axes together, but with "
                f"{len(design.genes)} genes and n_hidden={n_hidden} the decoder could not tell all the axes "
                "apart. Lower the latent sizes."
            )
        self.objective = _objective(variant, objective)
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        require_whole(0, seed=self.seed)
        shapes = None if nb_shape is None else _shapes(nb_shape, design.genes, gene_likelihood)

        with seeded(self.seed):
            self.module = ContrastiveModule(
                n_genes=len(design.genes),
                gene_likelihood=gene_likelihood,
                learn_shape=shapes is None,
                n_levels=[len(levels) for levels in design.levels.values()],
                n_continuous=len(design.scales),
                discriminator=self.objective.adversarial,
                **sizes,
            )
        if shapes is not None and self.module.head.log_shape is not None:
            self.module.head.log_shape.copy_(torch.tensor(shapes).log())
        self.outcome_: dict[str, Any] | None = None

        # Every option is saved by value, so that a later change of defaults leaves this model as it is.
        used = {k: v for k, v in asdict(self.objective).items() if k not in self.objective.unused()}
        self.init_params_ = self._get_init_params(
            locals() | {"seed": self.seed, "nb_shape": shapes, "objective": used}
        )
        self._model_summary_string = (
            f"MOCOcVAE with {n_background_latent} background and {n_salient_latent} salient axes, "
            f"{gene_likelihood} counts of {len(design.genes)} genes, weighting {self.objective.weighting} "
            f"and independence {self.objective.independence}."
        )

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
        accelerator: str = "auto",
        device: int | None = None,
        enable_progress_bar: bool = True,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Train until the validation loss stalls with the constraints met. A second call trains on.

        Afterwards ``history`` has a table for each recorded value, by step, and :meth:`report` judges the
        fit. A constraint that held-out cells do not meet, and a lack of salient signal, are warnings.

        Parameters
        ----------
        max_epochs, max_steps
            An upper limit, in passes over the larger group or in steps. By default 20,000 steps, or two
            passes if that is more.
        early_stopping
            If false, train up to the limit.
        indices
            The cells to train and validate on; by default all that have a label.
        validation_size
            Share of each label's cells to hold out.
        batch_size
            Cells of each group in a step.
        lr
            Peak learning rate.
        accelerator, device
            Lightning's name for the hardware, and the number of the GPU to use.
        enable_progress_bar, callbacks
            As in Lightning, where an epoch is a round of 100 steps.
        """
        require_whole(MIN_CELLS, batch_size=batch_size)
        require_positive(lr=lr, validation_size=validation_size)
        require_fraction(validation_size=validation_size)
        limits = {
            k: v for k, v in {"max_epochs": max_epochs, "max_steps": max_steps}.items() if v is not None
        }
        require_whole(1, **limits)

        cells, rows = self._training_cells(indices)
        training, validation = stratified_split(
            cells, rows, validation_size, np.random.default_rng(self.seed)
        )
        done = self.outcome_["n_steps"] if self.outcome_ else 0
        if not done:
            self.module.start_from(*cells.gene_moments(training))
        rng = np.random.default_rng([self.seed, 1, done])
        batches = TrainingBatches(cells, training, batch_size, ROUND, rng)
        per_unit = {"max_epochs": batches.steps_per_pass, "max_steps": 1}
        limit = min(
            (n * per_unit[k] for k, n in limits.items()), default=max(_MAX_STEPS, 2 * batches.steps_per_pass)
        )
        schedule = Schedule(limit, batches.steps_per_pass, early_stopping, warm=done > 0)
        plan = TrainingPlan(
            self.module, self.objective, schedule, validation_batches(cells, validation, rng), lr
        )
        try:
            with seeded(int(rng.integers(2**31))):
                fit(
                    plan,
                    batches,
                    accelerator=accelerator,
                    device=device,
                    enable_progress_bar=enable_progress_bar,
                    callbacks=callbacks,
                )
        finally:
            if plan.rounds:
                self._record(plan, done, cells, training, validation)
        for concern in self.report().concerns():
            warnings.warn(concern, stacklevel=2)

    def report(self) -> FitReport:
        """Return the outcome of training: convergence, constraints, active axes and each label's status."""
        if self.outcome_ is None:
            raise RuntimeError("The model is not trained. Call model.train() first.")
        design = self.design
        table = pd.Series(design.labels, name="n_cells").rename_axis(design.perturbation_key).to_frame()
        table["status"] = np.select(
            [
                table.index.isin(design.control),
                table.index.isin(design.confounded),
                table["n_cells"] < _FEW_CELLS,
            ],
            ["control", "not estimable", "few cells"],
            "ok",
        )
        outcome = self.outcome_ | {"constraints": pd.DataFrame(self.outcome_["constraints"])}
        return FitReport(**outcome, n_validation=len(self.validation_indices_), perturbations=table)

    @property
    def history(self) -> dict[str, pd.DataFrame] | None:
        """A one-column table by step for each recorded value. A higher ELBO is better."""
        if self.history_ is None:
            return None
        table = pd.DataFrame(self.history_).set_index("step")
        return {name: table[[name]] for name in table}

    def _training_cells(self, indices: Cells) -> tuple[CellTable, np.ndarray]:
        adata, design = self._data(None), self.design
        labels = design.read_labels(adata)
        rows = np.unique(cell_positions(adata.obs_names, indices))
        rows = rows[labels.codes[rows] >= 0]
        cells = design.read(adata, rows)
        if len(new := labels[rows][cells.labels[rows] < 0].unique()):
            raise ValueError(
                f"The labels {listing(new)} were not there at setup. Set up a new model for them."
            )
        require_groups(cells.control[rows], "The selection to train on")
        return cells, rows

    def _record(
        self, plan: TrainingPlan, done: int, cells: CellTable, training: np.ndarray, validation: np.ndarray
    ) -> None:
        """Keep the history and the outcome, as plain data that any later release can unpickle."""
        rounds = [
            {"step": done + step} | {k: float(v) for k, v in row.items()} for step, row in plan.rounds.items()
        ]
        self.history_: list[dict[str, float]] | None = [*(self.history_ or []), *rounds]
        self.train_indices_, self.validation_indices_ = training, validation
        self.test_indices_ = np.setdiff1d(np.arange(len(cells.size)), np.r_[training, validation])
        self.is_trained_ = True

        def salient(rows: np.ndarray) -> list[np.ndarray]:
            means = np.concatenate(self._map(lambda batch: self.module.inference(batch)[1].mean, cells, rows))
            return [means[cells.control[rows]], means[~cells.control[rows]]]

        held_out = salient(validation)
        self.outcome_ = {
            "n_steps": done + max(plan.rounds),
            "converged": plan.schedule.stalled_at is not None and max(plan.rounds) >= plan.schedule.end,
            "constraints": plan.constraints(plan.held_out).to_dict(),
            "n_active_axes": count_active_axes(salient(training), held_out),
            "n_salient_latent": held_out[0].shape[1],
        }


def _objective(variant: str, options: dict[str, Any]) -> Objective:
    require_choice("variant", variant, VARIANTS)
    for name in options:
        require_choice("option", name, asdict(VARIANTS[variant]))
    objective = replace(VARIANTS[variant], **options)
    if unused := sorted(objective.unused() & set(options)):
        raise ValueError(
            f"{listing(unused)} would have no effect with independence={objective.independence!r}"
            + (" and penalty='total_correlation'" if objective.adversarial else "")
            + ". Leave it out, or change independence."
        )
    return objective


def _shapes(nb_shape: ArrayLike, genes: list[str], gene_likelihood: str) -> list[float]:
    if gene_likelihood != "nb":
        raise ValueError(f"nb_shape has no effect with gene_likelihood={gene_likelihood!r}. Leave it out.")
    values = np.asarray(nb_shape, float)
    if isinstance(nb_shape, pd.Series):
        values = values[gene_positions(nb_shape.index, genes, "nb_shape lacks genes")]
    if values.shape not in ((), (len(genes),)) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"nb_shape needs one number above 0, or one for each of the {len(genes)} genes.")
    return np.broadcast_to(values, len(genes)).tolist()
