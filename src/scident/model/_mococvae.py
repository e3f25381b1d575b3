"""The contrastive count model: its options and its training."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_args

import numpy as np
import torch
from anndata import AnnData
from lightning.pytorch import Callback
from numpy.typing import ArrayLike

from scident._checks import (
    Cells,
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
    Schedule,
    TrainingBatches,
    TrainingPlan,
    fit,
    seeded,
    stratified_split,
    validation_batches,
)

from ._differential import Differential
from ._findings import Findings
from ._frame import Frame
from ._options import read_objective, read_shapes
from ._priors import SalientPrior, Table

_MAX_STEPS = 20_000


class MOCOcVAE(Findings, Differential):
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
    salient_prior
        Where each perturbation's salient latent is centred. ``"fixed"`` takes the :class:`Frame` of the
        training cells, which makes the axes repeat. ``"learned"`` trains the means, as iVAE does.
        ``"standard"`` centres all at zero and uses no label but control or perturbed. Or pass a frame, or a
        table of labels by axes, in which a missing label or a NaN is learned. If ``None``, it is ``"fixed"``
        for the default variant and ``"standard"`` for the published ones.
    salient_prior_variance
        Variances to go with supplied means, as labels by axes. The rest are 1.
    linear_start
        Start the salient encoder as a linear map to the fixed means, and not from random weights.
    gene_likelihood
        ``"nb"`` or ``"poisson"``.
    nb_shape
        Fixes the negative binomial shape, as the identifiability proof assumes: one number, one per gene,
        or a Series by gene name. By default it is learned.
    n_hidden, n_layers
        Width and number of the hidden layers. The background encoder has one layer more, and the decoder is
        no wider than the genes.
    seed
        Fixes the starting weights, the batches and the noise. If ``None``, it is drawn from torch's global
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
        salient_prior: str | Frame | Table | None = None,
        salient_prior_variance: Table | None = None,
        linear_start: bool = True,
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
        if salient_prior is None:
            salient_prior = "fixed" if variant == "default" else "standard"
        self._prior = SalientPrior(salient_prior, salient_prior_variance, design, n_salient_latent)
        self.salient_prior, self._linear_start = self._prior.kind, linear_start
        self.frame_ = salient_prior.to_dict() if isinstance(salient_prior, Frame) else None
        self.objective = read_objective(variant, self._prior.kind, objective)
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        require_whole(0, seed=self.seed)
        shapes = None if nb_shape is None else read_shapes(nb_shape, design.genes, gene_likelihood)

        with seeded(self.seed):
            self.module = ContrastiveModule(
                n_genes=len(design.genes),
                gene_likelihood=gene_likelihood,
                learn_shape=shapes is None,
                n_levels=[len(levels) for levels in design.levels.values()],
                n_continuous=len(design.scales),
                n_labels=len(design.labels),
                learn_prior=bool(np.isnan(self._prior.means).any()),
                discriminator=self.objective.adversarial,
                **sizes,
            )
        if shapes is not None and self.module.head.log_shape is not None:
            self.module.head.log_shape.copy_(torch.tensor(shapes).log())
        self._prior.install(self.module)

        # Every option is saved by value, so that a later change of defaults leaves this model as it is.
        used = {k: v for k, v in asdict(self.objective).items() if k not in self.objective.unused()}
        self.init_params_ = self._get_init_params(
            locals() | self._prior.arguments() | {"seed": self.seed, "nb_shape": shapes, "objective": used}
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

        cells, rows = self.design.read_labelled(self._data(None), indices)
        training, validation = stratified_split(cells, rows, validation_size)
        done = self.outcome_["n_steps"] if self.outcome_ else 0
        if not done:
            self.module.start_from(*cells.gene_moments(training))
            if frame := self._prior.start(self.module, cells, training, self._linear_start):
                self.frame_ = frame.to_dict()
        rng = np.random.default_rng([self.seed, 1, done])
        batches = TrainingBatches(cells, training, batch_size, ROUND, rng)
        per_unit = {"max_epochs": batches.steps_per_pass, "max_steps": 1}
        limit = min(
            (n * per_unit[k] for k, n in limits.items()), default=max(_MAX_STEPS, 2 * batches.steps_per_pass)
        )
        schedule = Schedule(limit, batches.steps_per_pass, early_stopping, warm=done > 0)
        plan = TrainingPlan(
            self.module,
            self.objective,
            schedule,
            validation_batches(cells, validation, rng),
            lr,
            torch.from_numpy(cells.labels[training[~cells.control[training]]]),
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
                self._record(plan, cells, training, validation)
        for concern in self.report().concerns():
            warnings.warn(concern, stacklevel=2)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that make this model afresh: ``MOCOcVAE(adata, **model.settings)``."""
        supplied = {"salient_prior": self.frame} if self.frame and self.salient_prior == "supplied" else {}
        return self.init_params_["non_kwargs"] | self.init_params_["kwargs"]["objective"] | supplied
