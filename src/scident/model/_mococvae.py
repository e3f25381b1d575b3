"""The contrastive model of a screen with controls."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import ArrayLike

from scident._arguments import require_whole
from scident._counts import count_matrix
from scident._frame import (
    MAX_AXES,
    CellTypes,
    Frame,
    by_label,
    fit_principal_axes,
    fit_to_labels,
    fit_to_states,
)
from scident._labels import Labels
from scident._screen import CellTable, Design
from scident._selection import Cells
from scident.module import ContrastiveModule, QueryModule
from scident.nn import GeneLikelihood

from . import _diagnostics, _differential
from ._alignment import alignment
from ._base import ScreenModel, registered_design
from ._building import build
from ._identifiability import Identifiability
from ._options import read_objective, read_shapes
from ._priors import FITTED, SalientPrior, Table
from ._query import map_query
from ._report import FitReport
from ._setup import fit_design
from ._sizes import LatentSizes, suggest_sizes

_USUAL_SIZE = 10
_SPARE_AXES = 2


class MOCOcVAE(ScreenModel):
    """Split cells into a background latent, shared with controls, and a salient one that perturbations add.

    This is the multi-objective, constrained contrastive VAE of Lopez et al. 2024, by default with a
    further constraint that aligns the backgrounds of the two groups.

    Parameters
    ----------
    adata
        A screen registered with :meth:`setup_anndata`.
    n_background_latent, n_salient_latent
        Sizes of the two blocks. By default the salient one gets an axis for each programme that training
        finds, and two more; with no programmes it has 10.
    variant
        A key of :data:`VARIANTS`: ``"default"``, the original ``"cVAE"``, or the paper's ``"SO-cVAE"``,
        ``"MO-cVAE"``, ``"U-cVAE"``, ``"SO-CO-cVAE"`` or ``"MO-CO-cVAE"``.
    salient_prior
        Where each perturbation's salient latent is centred. ``"fixed"`` takes the :class:`Frame` of the
        training cells, whose axes are gene programmes. ``"mixture"`` finds programmes with no label but
        control or perturbed. ``"learned"`` trains the means, as iVAE does.
        ``"standard"`` centres all at zero and uses no label but control or perturbed. Or pass a frame, or a
        table of labels by axes, in which a missing label or a NaN is learned. If ``None``, it is ``"fixed"``
        for the default variant and ``"standard"`` for the published ones.
    salient_prior_variance
        Variances to go with supplied means, as labels by axes. The rest are 1.
    linear_start
        Start from the frame's programmes, or from a linear map to supplied means. Random weights can miss
        weak perturbations.
    gene_likelihood
        ``"nb"``, the default for counts; ``"poisson"``; or ``"gaussian"``, for data set up as ``continuous``.
    decoder
        ``"piecewise"`` linear, or ``"linear"``. With counts, the second is the contrastive generalised latent
        variable model (CGLVM) of Jones et al. 2022.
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
    >>> adata = scident.datasets.demo_screen(n_cells=2000)
    >>> MOCOcVAE.setup_anndata(adata, perturbation_key="perturbation", control="control")
    >>> model = MOCOcVAE(adata, n_salient_latent=4, seed=0)
    >>> model.train(enable_progress_bar=False)
    >>> model.get_latent_representation(representation_kind="salient").shape
    (2000, 4)
    """

    frame_: dict[str, Any] | None

    def __init__(
        self,
        adata: AnnData | None,
        *,
        n_background_latent: int = 10,
        n_salient_latent: int | None = None,
        variant: str = "default",
        salient_prior: str | Frame | Table | None = None,
        salient_prior_variance: Table | None = None,
        linear_start: bool = True,
        gene_likelihood: GeneLikelihood | None = None,
        decoder: Literal["piecewise", "linear"] = "piecewise",
        nb_shape: ArrayLike | None = None,
        n_hidden: int = 128,
        n_layers: int = 1,
        seed: int | None = None,
        registry: dict | None = None,
        **objective: Any,
    ):
        super().__init__(adata, registry)
        design = self.design
        self._size_is_open = n_salient_latent is None
        if n_salient_latent is None:
            require_whole(1, n_background_latent=n_background_latent, n_hidden=n_hidden)
            room = min(n_hidden, len(design.genes)) - n_background_latent
            needed = salient_prior.n_axes if isinstance(salient_prior, Frame) else 1
            n_salient_latent = max(min(_USUAL_SIZE, room), needed, 1)
        sizes = {
            "n_background_latent": n_background_latent,
            "n_salient_latent": n_salient_latent,
            "n_hidden": n_hidden,
            "n_layers": n_layers,
        }
        require_whole(1, **sizes)
        if isinstance(salient_prior, str) and salient_prior == "mixture" and not linear_start:
            raise ValueError(
                "salient_prior='mixture' needs its start from the frame. Leave linear_start out."
            )
        if salient_prior is None:
            salient_prior = "fixed" if variant == "default" else "standard"
        self._prior = SalientPrior(salient_prior, salient_prior_variance, design, n_salient_latent)
        self.salient_prior = self._prior.kind
        self._linear_start = linear_start
        self.frame_ = salient_prior.to_dict() if isinstance(salient_prior, Frame) else None
        self.objective = read_objective(variant, self._prior.kind, objective)
        parts: dict[str, Any] = {
            "learn_shape": nb_shape is None,
            "mixture": self._prior.kind == "mixture",
            "learn_prior": bool(np.isnan(self._prior.means).any()),
        }
        kind = ContrastiveModule
        if design.reference_width is not None:
            kind = QueryModule
            parts["width"] = design.reference_width
            # The constraints are on the encoders, which do not move.
            self.objective = replace(self.objective, independence="none", alignment_bound=None)
        gene_likelihood = build(self, kind, gene_likelihood, decoder, seed, **parts, **sizes)
        shapes = None if nb_shape is None else read_shapes(nb_shape, design.genes, gene_likelihood)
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
            f"{gene_likelihood} likelihood for {len(design.genes)} genes, weighting "
            f"{self.objective.weighting} and independence {self.objective.independence}."
        )

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        design: Design | None = None,
        *,
        source_registry: dict | None = None,
        **keywords: Any,
    ) -> None:
        """Check a screen and register it. Counts and ``obs`` are not changed; a view becomes a copy.

        Parameters
        ----------
        adata
            Cells by genes. If :func:`scident.pp.select_genes` has marked genes, those are modelled,
            with any others that the programmes need.
        design, **keywords
            A :class:`scident.Design`, or its keywords: ``perturbation_key``, ``control``, ``layer``,
            ``batch_key`` and so on. Cells with no label are left out of training, and can still be embedded.
        source_registry
            Passed by :meth:`load`, to read ``adata`` as the training data were read.
        """
        design = Design(**Design.of(design, keywords).keywords)
        count_matrix(adata, design.layer)
        fitted = fit_design(adata, design) if source_registry is None else registered_design(source_registry)
        cls._enrol(adata, design.keywords, fitted, source_registry)

    @classmethod
    def load_query_data(
        cls, adata: AnnData, reference_model: Self | str | os.PathLike[str], **setup: Any
    ) -> Self:
        """Map a screen with new lanes, new guides or other genes onto a reference, which is not changed.

        The result is a model of ``adata`` with the reference's encoders, and embeds it at once. Each new lane
        is centred on its controls. ``train()`` then fits only the new lanes' effects on expression, for the
        methods that decode. It moves no embedding.

        Parameters
        ----------
        adata
            The new cells, with controls, and half of the reference's genes or more. A lane or a label that
            bears a name from the reference is taken to be the same.
        reference_model
            A trained model, or the folder of one. Its cells are not needed.
        **setup
            The arguments of :meth:`setup_anndata` that differ here, such as ``control`` or ``batch_key``.
        """
        return map_query(cls, adata, reference_model, setup)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that make this model afresh: ``MOCOcVAE(adata, **model.settings)``."""
        supplied = {"salient_prior": self.frame} if self.frame and self.salient_prior == "supplied" else {}
        size = {"n_salient_latent": None} if self._size_is_open else {}
        return self.init_params_["non_kwargs"] | self.init_params_["kwargs"]["objective"] | supplied | size

    @property
    def frame(self) -> Frame | None:
        """The frame that was supplied, or fitted in training; ``None`` if there is none."""
        return None if self.frame_ is None else Frame.from_dict(self.frame_)

    @property
    def fits_frame(self) -> bool:
        """Whether training fits a frame to the model's own screen."""
        return self.salient_prior in FITTED

    def report(self) -> FitReport:
        """Return the outcome of training: convergence, constraints, active axes and each label's status."""
        return _diagnostics.fit_report(self)

    def identifiability(self) -> Identifiability:
        """Say which salient directions the theory identifies for this fit, and why."""
        return _diagnostics.identifiability(self)

    def suggest_latent_sizes(self) -> LatentSizes:
        """Say how many axes of each block held-out cells need. Ask a model that was given plenty."""
        return suggest_sizes(self._outcome()["probe"], self.module.prior.fixed_mean.shape[1], self.frame)

    def differential_expression(
        self,
        adata: AnnData | None = None,
        groupby: str | None = None,
        group1: Labels | None = None,
        group2: Labels | None = None,
        idx1: Cells = None,
        idx2: Cells = None,
        *,
        mode: Literal["change", "vanilla"] = "change",
        delta: float = 0.25,
        fdr_target: float = 0.05,
        gene_list: str | Sequence[str] | None = None,
        n_samples_overall: int = 5000,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Compare decoded expression as scvi-tools does, with the controls as the default reference.

        Both sides are decoded in the batches and covariates of the first, so those cannot differ. A control
        has no salient latent, whichever group it is in. The probabilities are the model's beliefs about
        single cells, and the model saw the labels: for p-values, use :func:`scident.tl.genes`.

        Parameters
        ----------
        adata
            The cells; by default those of the setup.
        groupby
            The ``obs`` column of the groups; by default the perturbation.
        group1
            The groups to compare, one at a time; by default all but the reference.
        group2
            The reference group or groups. By default, the controls that are outside the first group.
        idx1, idx2
            Cells, in place of groups.
        mode
            ``"change"`` asks whether the log2 fold change is beyond ``delta`` in one direction, and
            ``"vanilla"`` whether the first side is higher.
        delta, fdr_target
            For ``"change"``. ``is_de_fdr_0.05`` marks the genes whose mean ``proba_not_de`` is within the
            target.
        gene_list
            The genes to compare.
        n_samples_overall, seed
            Posterior draws for each side, and their seed.

        Returns
        -------
        scvi-tools' columns, by gene, with ``comparison``, ``group1`` and ``group2``. ``scale1`` and
        ``scale2`` are counts in a cell of median depth.
        """
        return _differential.differential_expression(
            self,
            adata,
            groupby,
            group1,
            group2,
            idx1,
            idx2,
            mode=mode,
            delta=delta,
            fdr_target=fdr_target,
            gene_list=gene_list,
            n_samples_overall=n_samples_overall,
            seed=seed,
        )

    def _plan(
        self, cells: CellTable, training: np.ndarray, types: Callable[[], CellTypes], of_format_1: bool
    ) -> None:
        """Fit the frame, and make room for its axes and its genes."""
        if not self.fits_frame:
            return
        adata = self._data(None)
        design = self.design
        settings = self.init_params_["non_kwargs"]
        size = settings["n_salient_latent"]
        if of_format_1:
            layout = by_label(adata, replace(design, continuous_covariate_keys=[]), training)
            self.frame_ = fit_principal_axes(layout, design, cells, training, size).to_dict()
            return
        room = min(settings["n_hidden"], len(design.genes)) - settings["n_background_latent"]
        max_axes = min(MAX_AXES, room) if self._size_is_open else size
        if self.salient_prior == "mixture":
            frame = fit_to_states(adata, design, cells, training, types(), max_axes)
        else:
            # Shapes that were given for the model's genes leave it no room for others.
            add_genes = settings["nb_shape"] is None
            frame = fit_to_labels(adata, design, cells, training, types(), max_axes, add_genes=add_genes)
        if self._size_is_open and frame.n_axes:
            size = min(frame.n_axes + _SPARE_AXES, room)
        self._rebuild(replace(design, genes=frame.weights.index.tolist()), n_salient_latent=size)
        self.frame_ = frame.to_dict()

    def _start(self, cells: CellTable, training: np.ndarray) -> None:
        frame = self.frame if self.fits_frame else None
        self._prior.start(self.module, frame, self.adata, cells, training, self._linear_start)

    def _alignment(self, cells: CellTable, rows: np.ndarray, types: Callable[[], CellTypes]) -> np.ndarray:
        codes = alignment(self._data(None), self.design, self.module, cells, rows)
        if self.module.reader is not None:
            codes[types().surplus(rows), 0] = -1
        return codes

    def _needs_prior_at_once(self) -> bool:
        # Random weights would settle on axes of their own during a warm-up, and no step undoes a reflection.
        return not self._linear_start and bool(self.module.prior.fixed_mean.any())

    def _assess(self, cells: CellTable, training: np.ndarray, validation: np.ndarray) -> dict[str, Any]:
        return _diagnostics.measure_fit(self, cells, training, validation)

    def _concerns(self) -> list[str]:
        return self.report().concerns()
