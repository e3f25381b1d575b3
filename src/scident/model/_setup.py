"""Registering a screen that has controls."""

from __future__ import annotations

from typing import Any

from anndata import AnnData

from scident._checks import Labels, as_list

from ._base import ScreenModel


class PerturbationSetup(ScreenModel):
    """A model of controls and perturbed cells."""

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        *,
        perturbation_key: str,
        control: Labels,
        layer: str | None = None,
        batch_key: str | None = None,
        size_factor_key: str | None = None,
        categorical_covariate_keys: Labels | None = None,
        continuous_covariate_keys: Labels | None = None,
        allow_fractional_counts: bool = False,
        guide_key: str | None = None,
        pair_separator: str = "+",
        continuous: bool = False,
        source_registry: dict | None = None,
    ) -> None:
        """Check a screen and register it. Counts and ``obs`` are not changed; a view becomes a copy.

        Parameters
        ----------
        adata
            Cells by genes. If :func:`scident.pp.select_genes` has marked genes, only those are modelled.
        perturbation_key
            The ``obs`` column with each cell's perturbation. Cells with none are left out of training,
            and can still be embedded.
        control
            The label or labels of the control cells.
        layer
            The layer with raw counts; ``X`` if ``None``.
        batch_key
            The ``obs`` column with the lane or run.
        size_factor_key
            An ``obs`` column that is proportional to each cell's depth. By default, the cell's total
            over the modelled genes, which is poor for a panel of a few dozen genes.
        categorical_covariate_keys, continuous_covariate_keys
            Further ``obs`` columns for the decoder to account for.
        allow_fractional_counts
            Accept corrected counts that are not whole numbers.
        guide_key
            The ``obs`` column with each cell's guide. Tests then allow for guides differing from each other.
            Without it, each label counts as one guide.
        pair_separator
            What joins the targets of a combination, as in ``A+B``.
        continuous
            The values are not counts but, say, protein levels or normalised expression, with NaN where one is
            missing. The likelihood is then Gaussian.
        source_registry
            Passed by :meth:`load`, to read ``adata`` as the training data were read.
        """
        arguments: dict[str, Any] = {
            "perturbation_key": perturbation_key,
            "control": as_list(control),
            "layer": layer,
            "batch_key": batch_key,
            "size_factor_key": size_factor_key,
            "categorical_covariate_keys": as_list(categorical_covariate_keys),
            "continuous_covariate_keys": as_list(continuous_covariate_keys),
            "allow_fractional_counts": allow_fractional_counts,
            "guide_key": guide_key,
            "pair_separator": pair_separator,
            "continuous": continuous,
        }
        cls._register(adata, arguments, arguments, source_registry)
