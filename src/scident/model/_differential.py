"""scvi-tools' Bayesian differential expression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scvi.model.base import DifferentialComputation

from scident._arguments import require_choice, require_fraction, require_positive, require_whole
from scident._labels import Labels, clean_labels, match_labels, obs_column
from scident._selection import Cells, cell_positions

from ._outputs import Outputs

# Added to both sides of a fold change, as counts in a cell of median depth.
_PSEUDOCOUNT = 0.01


class Differential(Outputs):
    """Compares what the decoder expects of two groups of cells."""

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
        self.design.require_counts("differential_expression")
        require_choice("mode", mode, ("change", "vanilla"))
        require_positive(delta=delta)
        require_fraction(fdr_target=fdr_target)
        require_whole(2, n_samples_overall=n_samples_overall)
        adata = self._data(adata)
        control = np.asarray(self.design.read_labels(adata).isin(self.design.control))
        comparisons = self._comparisons(adata, control, groupby, (group1, group2), (idx1, idx2))
        decode, rng = self.get_decoder(adata, gene_list=gene_list), np.random.default_rng(seed)
        posteriors = [
            self.get_latent_representation(adata, representation_kind=block, return_dist=True)
            for block in ("background", "salient")
        ]

        def sample(_: AnnData, indices: np.ndarray, **__: Any) -> np.ndarray:
            cells = rng.choice(indices, n_samples_overall)
            background, salient = (
                rng.normal(mean[cells], variance[cells] ** 0.5) for mean, variance in posteriors
            )
            return decode(background, salient * ~control[cells, None], settings)

        manager = self.get_anndata_manager(self._validate_anndata(adata), required=True)
        computation, tables = DifferentialComputation(sample, None, manager), []
        for (name1, name2), (first, second) in comparisons.items():
            settings = rng.choice(np.flatnonzero(first), n_samples_overall)
            result = computation.get_bayes_factors(
                first, second, mode, use_observed_batches=True, delta=delta, pseudocounts=_PSEUDOCOUNT
            )
            table = pd.DataFrame(result, self.get_var_names()[self._genes(gene_list)])
            table = table.sort_values("proba_de" if mode == "change" else "bayes_factor", ascending=False)
            if mode == "change":
                table[f"is_de_fdr_{fdr_target}"] = table["proba_not_de"].expanding().mean() <= fdr_target
            tables.append(table.assign(comparison=f"{name1} vs {name2}", group1=name1, group2=name2))
        return pd.concat(tables)

    def _comparisons(
        self,
        adata: AnnData,
        control: np.ndarray,
        groupby: str | None,
        groups: tuple[Labels | None, Labels | None],
        cells: tuple[Cells, Cells],
    ) -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]:
        """Return the two masks of each comparison."""
        key = groupby or self.design.perturbation_key
        labels, sides = clean_labels(obs_column(adata, "groupby", key)), []
        for number, names, indices in zip((1, 2), groups, cells, strict=True):
            if names is not None and indices is not None:
                raise ValueError(f"group{number} and idx{number} both choose cells. Pass one of them.")
            if indices is not None:
                mask = np.isin(np.arange(adata.n_obs), cell_positions(adata.obs_names, indices))
                sides.append({f"idx{number}": mask})
            else:
                known = labels.categories
                chosen = [] if names is None else match_labels(f"group{number}", names, known, repr(key))
                sides.append({name: np.asarray(labels == name) for name in chosen})
        name, reference = "control", control
        if sides[1]:
            name, reference = " + ".join(sides[1]), np.any(list(sides[1].values()), axis=0)
        firsts = sides[0] or {
            label: np.asarray(labels == label) for label in labels[~reference].dropna().unique()
        }
        comparisons = {(label, name): (mask, reference & ~mask) for label, mask in firsts.items()}
        if not comparisons or not all(second.any() for _, second in comparisons.values()):
            raise ValueError(
                f"The reference ({name}) needs cells outside the group that it is compared with."
            )
        return comparisons
