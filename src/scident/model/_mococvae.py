"""The contrastive count model: its options and its training."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
import torch
from anndata import AnnData
from numpy.typing import ArrayLike

from scident._arguments import require_whole
from scident._counts import count_matrix
from scident._frame import Frame
from scident._screen import CellTable, Design
from scident.module import ContrastiveModule, QueryModule
from scident.nn import GeneLikelihood

from ._base import registered_design
from ._differential import Differential
from ._hub import Sharing
from ._options import read_objective, read_shapes
from ._priors import SalientPrior, Table
from ._query import QueryMapping
from ._setup import fit_design


class MOCOcVAE(QueryMapping, Differential, Sharing):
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
        Start the salient encoder as a linear map to the fixed means, and not from random weights, which
        can miss weak perturbations.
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
        sizes = {
            "n_background_latent": n_background_latent,
            "n_salient_latent": n_salient_latent,
            "n_hidden": n_hidden,
            "n_layers": n_layers,
        }
        require_whole(1, **sizes)
        if salient_prior is None:
            salient_prior = "fixed" if variant == "default" else "standard"
        self._prior = SalientPrior(salient_prior, salient_prior_variance, design, n_salient_latent)
        self.salient_prior, self._linear_start = self._prior.kind, linear_start
        self.frame_ = salient_prior.to_dict() if isinstance(salient_prior, Frame) else None
        self.objective = read_objective(variant, self._prior.kind, objective)
        parts: dict[str, Any] = {
            "learn_shape": nb_shape is None,
            "learn_prior": bool(np.isnan(self._prior.means).any()),
        }
        kind = ContrastiveModule
        if design.reference_width is not None:
            kind, parts["width"] = QueryModule, design.reference_width
            # The constraints are on the encoders, which do not move.
            self.objective = replace(self.objective, independence="none", alignment_bound=None)
        gene_likelihood = self._build(kind, gene_likelihood, decoder, seed, **parts, **sizes)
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
            Cells by genes. If :func:`scident.pp.select_genes` has marked genes, only those are modelled.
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

    def _start(self, cells: CellTable, training: np.ndarray) -> None:
        if frame := self._prior.start(self.module, cells, training, self._linear_start):
            self.frame_ = frame.to_dict()

    def _needs_prior_at_once(self) -> bool:
        # Random weights would settle on axes of their own during a warm-up, and no step undoes a reflection.
        return not self._linear_start and bool(self.module.prior.fixed_mean.any())

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that make this model afresh: ``MOCOcVAE(adata, **model.settings)``."""
        supplied = {"salient_prior": self.frame} if self.frame and self.salient_prior == "supplied" else {}
        return self.init_params_["non_kwargs"] | self.init_params_["kwargs"]["objective"] | supplied
