"""What a user should know about a fit before trusting it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, stats

from scident._arguments import listing
from scident._keys import FEW_CELLS, NOT_ESTIMABLE

from ._constraints import judge, violations

_LEVEL = 0.01
_HELD = {
    "cka": "Held-out cells show no clear dependence between the two blocks",
    "mmd": "Held-out cells show no clear difference between the controls' background and the others'",
}
_CONSTRAINTS = {
    "cka": "the response map partly shows the cells' background. Name any batch that the design lacks, or "
    "train for longer",
    "mmd": "the background map partly shows the perturbation, so do not take its clusters for cell types. "
    "Raise n_salient_latent, or train for longer",
}


@dataclass(frozen=True)
class FitReport:
    """The outcome of training, judged on held-out cells. Print it to read it.

    Attributes
    ----------
    n_steps
        Steps taken over all calls of ``train``.
    converged
        Whether the validation loss had stopped improving.
    constraints
        For ``cka`` and ``mmd``, where in force: ``bound``, the held-out ``value``, its
        ``standard_error``, and a ``status``. That is ``met`` or ``not met`` if the value is two standard
        errors under or over the bound, and otherwise ``cannot tell``. The boolean ``met`` allows two
        standard errors: it is false only for ``not met``.
    n_active_axes
        Salient directions in which held-out perturbed cells lie further out than held-out controls,
        or the axes of the fitted frame if those are more. An axis along which no cell varies never counts.
    n_salient_latent, n_validation
        The number of salient axes, and of held-out cells.
    perturbations
        For each label, ``n_cells`` and a ``status``: ``control``, ``ok``, ``few cells`` or
        ``not estimable``.
    truncated
        Whether the frame found more axes than there was room for.
    """

    n_steps: int
    converged: bool
    constraints: pd.DataFrame
    n_active_axes: int
    n_salient_latent: int
    n_validation: int
    perturbations: pd.DataFrame
    truncated: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "constraints", judge(self.constraints))

    def concerns(self) -> list[str]:
        """Return a sentence for each thing that went wrong in training."""
        found = violations(self.constraints, _CONSTRAINTS)
        if not self.n_active_axes:
            found.append(
                f"There is no salient signal: 0 of {self.n_salient_latent} axes are active in "
                f"{self.n_validation} held-out cells. Do not interpret the salient embedding."
            )
        if self.truncated:
            found.append(
                "The perturbations differ in more directions than there are axes. Raise n_salient_latent."
            )
        return found

    def verdict(self, faults: Sequence[str] = ()) -> list[str]:
        """Say in a sentence whether to use the model. Further ones give each fault, and what to do about it.

        ``faults`` are sentences on what other checks found.
        """
        unfinished = ["Training stopped before it converged, so the maps may change. Raise max_steps."]
        faults = [*self.concerns(), *unfinished * (not self.converged), *faults]
        if not self.n_active_axes:
            return ["The model found no response, so use only its background.", *faults]
        return ["Use the model with care." if faults else "The model fits well.", *faults]

    def details(self) -> list[str]:
        """Return a sentence for each check that found no fault, and for the labels that were left out."""
        ending = "converged" if self.converged else "stopped before converging"
        spare = " The others are spare." * (0 < self.n_active_axes < self.n_salient_latent)
        lines = [
            f"Trained for {self.n_steps} steps; {ending}.",
            f"Salient axes that carry a response: {self.n_active_axes} of {self.n_salient_latent}.{spare}",
        ]
        lines += [
            f"{_HELD[row.Index]} ({row.Index.upper()} {row.value:.2g}, which does not clearly exceed its "
            f"bound of {row.bound:g})."
            for row in self.constraints[self.constraints["met"]].itertuples()
        ]
        for status in NOT_ESTIMABLE, FEW_CELLS:
            if len(labels := self.perturbations.index[self.perturbations["status"] == status]):
                lines.append(f"{status.capitalize()}: {listing(labels)}.")
        return lines

    def __str__(self) -> str:
        return "\n".join([*self.verdict(), *self.details()])


def count_active_axes(training: list[np.ndarray], held_out: list[np.ndarray]) -> int:
    """Count the salient directions that set perturbed cells apart. Each pair is (controls, perturbed cells).

    Variance alone would count the noise that the encoder passes on. So the training cells propose
    directions, by the ratio of the groups' second moments about the controls' mean, and the held-out
    cells test each one: a one-sided Welch test of the squared coordinates, at 1% after Holm's correction.
    """
    centre = training[0].mean(axis=0)
    n_axes = training[0].shape[1]
    control, perturbed = ((x - centre).T.astype(float) @ (x - centre) / len(x) for x in training)
    ridge = (1e-3 * np.trace(control + perturbed) / n_axes + 1e-12) * np.eye(n_axes)
    directions = linalg.eigh(perturbed, control + ridge)[1]
    control, perturbed = (np.square((x - centre) @ directions) for x in held_out)
    moments = [
        v for x in (perturbed, control) for v in (x.mean(axis=0), x.std(axis=0, ddof=1) + 1e-12, len(x))
    ]
    # A few controls can look tight by chance, so they are given at least the variance of a pooled test.
    pvalues = np.maximum(
        *(
            stats.ttest_ind_from_stats(*moments, equal_var=flag, alternative="greater").pvalue
            for flag in (False, True)
        )
    )
    return int(np.cumprod(np.sort(pvalues) * np.arange(n_axes, 0, -1) < _LEVEL).sum())
