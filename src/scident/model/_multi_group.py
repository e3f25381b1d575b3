"""The model of several groups, none of which is a control."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_choice, require_whole
from scident._counts import count_matrix
from scident._labels import match_labels
from scident._screen import Design
from scident._selection import Cells
from scident.module import MultiGroupModule
from scident.nn import GeneLikelihood
from scident.train import GroupObjective

from ._base import ScreenModel, registered_design
from ._building import build
from ._constraints import judge, violations
from ._outputs import select_cells
from ._setup import fit_groups

_KEYWORDS = (
    "layer",
    "batch_key",
    "size_factor_key",
    "categorical_covariate_keys",
    "continuous_covariate_keys",
    "allow_fractional_counts",
    "continuous",
)
_UNMET = {
    "cka": "the shared and private blocks depend on each other",
    "mmd": "the shared block differs by group",
}


class MultiGroupVAE(ScreenModel):
    """Split cells into a latent that all groups share, and a private one for each group.

    This is the model of multiGroupVI (Weinberger et al. 2022), with the decoder, the weighting and the
    constraints of :class:`MOCOcVAE`. Each block is identified up to a linear map. In the methods that the two
    have in common, ``as_control=True`` takes out the private block.

    Parameters
    ----------
    adata
        Cells registered with :meth:`setup_anndata`.
    n_shared_latent, n_private_latent
        Sizes of the shared block, and of each private one.
    weighting
        ``"mgda"`` over all the groups' ELBOs, or ``"equal"``.
    cka_bound
        Bound on the dependence between the blocks, averaged over groups; ``None`` for none.
    alignment_bound
        Bound on the squared MMD between groups in the shared block; ``None`` for none. It assumes that the
        groups hold the same kinds of cells, and moves a kind that only one has into that group's block.
    private_kl_weight
        Weight of the private KL terms. At 1, the ELBO has no reason to keep what the groups share out of
        spare private axes.
    gene_likelihood, decoder, n_hidden, n_layers, seed, registry
        As in :class:`MOCOcVAE`.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.simulate_groups(n_cells=100)
    >>> MultiGroupVAE.setup_anndata(adata, group_key="group")
    >>> MultiGroupVAE(adata).groups
    ['group0', 'group1', 'group2']
    """

    blocks = ("shared", "private")

    def __init__(
        self,
        adata: AnnData | None,
        *,
        n_shared_latent: int = 10,
        n_private_latent: int = 10,
        weighting: Literal["equal", "mgda"] = "mgda",
        cka_bound: float | None = 0.01,
        alignment_bound: float | None = 0.002,
        private_kl_weight: float = 4.0,
        gene_likelihood: GeneLikelihood | None = None,
        decoder: Literal["piecewise", "linear"] = "piecewise",
        n_hidden: int = 128,
        n_layers: int = 1,
        seed: int | None = None,
        registry: dict | None = None,
    ):
        super().__init__(adata, registry)
        require_whole(
            1,
            n_shared_latent=n_shared_latent,
            n_private_latent=n_private_latent,
            n_hidden=n_hidden,
            n_layers=n_layers,
        )
        self.objective = GroupObjective(
            weighting=weighting,
            independence="none" if cka_bound is None else "constraint",
            cka_bound=cka_bound or 0.0,
            alignment_bound=alignment_bound,
            salient_kl_weight=private_kl_weight,
        )
        gene_likelihood = build(
            self,
            MultiGroupModule,
            gene_likelihood,
            decoder,
            seed,
            n_background_latent=n_shared_latent,
            n_salient_latent=n_private_latent * len(self.groups),
            n_hidden=n_hidden,
            n_layers=n_layers,
            learn_shape=True,
            learn_prior=True,
        )
        self.module.prior.is_learned[:-1] = True
        self.init_params_ = self._get_init_params(locals() | {"seed": self.seed})
        self._model_summary_string = (
            f"MultiGroupVAE of {len(self.groups)} groups, with {n_shared_latent} shared axes and "
            f"{n_private_latent} private ones for each."
        )

    @classmethod
    def setup_anndata(
        cls, adata: AnnData, *, group_key: str, source_registry: dict | None = None, **keywords: Any
    ) -> None:
        """Check the cells and register them. ``group_key`` is the ``obs`` column with 2 to 50 groups.

        Cells with no group are left out of training, and have no private block. The other keywords are those
        of :class:`scident.Design` that describe the counts and the covariates.
        """
        for name in keywords:
            require_choice("keyword", name, _KEYWORDS)
        design = Design(perturbation_key=group_key, control=[], **keywords)
        count_matrix(adata, design.layer)
        fitted = fit_groups(adata, design) if source_registry is None else registered_design(source_registry)
        arguments = {"group_key": group_key} | {name: getattr(design, name) for name in _KEYWORDS}
        cls._enrol(adata, arguments, fitted, source_registry)

    @property
    def groups(self) -> list[str]:
        """The groups, in the order of the private blocks and of the numbers in ``history``."""
        return list(self.design.labels)

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        representation_kind: str = "shared",
        group: Hashable | None = None,
        **options: Any,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return the ``"shared"`` block, or the ``"private"`` blocks side by side, or that of one ``group``.

        A cell is zero in every private block but its own. The options are those of
        :meth:`MOCOcVAE.get_latent_representation`.
        """
        values = super().get_latent_representation(
            adata, indices, representation_kind=representation_kind, **options
        )
        if representation_kind == "shared":
            if group is not None:
                raise ValueError("group picks a private block. Pass representation_kind='private' with it.")
            return values
        cells, rows = select_cells(self, adata, indices)
        owner = np.repeat(range(len(self.groups)), self.init_params_["non_kwargs"]["n_private_latent"])
        names = self.groups if group is None else match_labels("group", group, self.groups, "the groups")
        kept = pd.Index(self.groups)[owner].isin(names)
        own = owner == cells.labels[rows, None]
        if isinstance(values, tuple):
            return (values[0] * own)[:, kept], (values[1] * own)[:, kept]
        return (values * own)[:, kept]

    def constraints(self) -> pd.DataFrame:
        """Return each constraint's ``bound``, held-out ``value`` and ``status``, as in :class:`FitReport`."""
        return judge(self._outcome()["constraints"])

    def _concerns(self) -> list[str]:
        return violations(self.constraints(), _UNMET)
