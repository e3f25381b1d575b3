"""Which salient directions the theory pins down for one fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scident._keys import UNIDENTIFIED, axis_names
from scident.nn import LabelPrior

from ._constraints import unmet
from ._probe import DEAD_VARIANCE

EXACT = "exact"
LINEAR = "up to a linear map"

_IN_SPAN = 0.99
_MIN_CONDITIONING = 1e-4
_MIN_SLOPE = 0.1


@dataclass(frozen=True, repr=False)
class Identifiability:
    """What would be the same in any fit that explains the data equally well. Print it to read it.

    These are statements about the model's optimum with unlimited cells. :func:`scident.tl.stability`
    measures what repeats in practice.

    Attributes
    ----------
    axes
        For each salient axis: ``status``, ``reason``, whether it is ``active``, the ``variance`` of
        held-out cells, and their ``slope`` on the prior's means, which is near 1 if they follow them.
    directions
        Rows are an orthonormal basis of the span of the fixed means. They need not lie along axes.
    rank, conditioning
        Of the fixed means, weighted by the root of each label's size: how many directions they span, and
        the weakest over the strongest.
    rank_without_controls
        The rank of their differences. The published theorem covers that much, and the rest relies on our
        argument that controls pin the origin.
    decoder_conditioning, injective
        The worst ratio of singular values of the decoder's Jacobian, over held-out cells and active axes,
        and whether it is clear of zero.
    constraints
        As in :class:`FitReport`.
    notes
        Assumptions that this fit does not meet, and other cautions.
    """

    axes: pd.DataFrame
    directions: pd.DataFrame
    rank: int
    conditioning: float
    rank_without_controls: int
    decoder_conditioning: float
    injective: bool
    constraints: pd.DataFrame
    notes: list[str]

    def __repr__(self) -> str:
        count = self.axes["status"].value_counts()
        lines = [
            f"Of {len(self.axes)} salient axes, {count.get(EXACT, 0)} are identified exactly, "
            f"{count.get(LINEAR, 0)} up to a linear map and {count.get(UNIDENTIFIED, 0)} not at all."
        ]
        for (status, reason), axes in self.axes.groupby(["status", "reason"], sort=False):
            lines.append(f"  {', '.join(axes.index)}: {status}; {reason}.")
        if self.rank:
            lines.append(
                f"The fixed means have rank {self.rank} ({self.rank_without_controls} without the controls "
                f"as origin) and conditioning {self.conditioning:.2g}."
            )
        lines.append(
            f"The decoder is {'' if self.injective else 'not '}injective on held-out cells "
            f"(conditioning {self.decoder_conditioning:.2g})."
        )
        lines.extend(unmet(self.constraints) + ".")
        return "\n".join([*lines, *self.notes])


def assess(
    prior: LabelPrior, sizes: np.ndarray, probed: dict[str, Any], constraints: pd.DataFrame, notes: list[str]
) -> Identifiability:
    """Apply the theory to a prior. ``sizes`` holds each label's cells, with 0 for controls."""
    state = {name: value[:-1].cpu().numpy()[sizes > 0] for name, value in prior.state_dict().items()}
    means = np.where(state["is_learned"], state["learned_mean"], state["fixed_mean"]).astype(float)
    natural = means / np.exp(state["log_variance"])
    fixed = ~state["is_learned"].any(axis=1)
    root = np.sqrt(sizes[sizes > 0])[:, None]
    n_axes = means.shape[1]
    exact, strengths = _span((root * natural)[fixed])
    # Learned means count only where they stand out from what sampling gives labels with no effect.
    unexplained = (root * means)[~fixed] @ (np.eye(n_axes) - exact.T @ exact)
    learned = _span(unexplained, floor=np.sqrt(len(unexplained)) + np.sqrt(n_axes))[0]
    in_exact, in_learned = (np.square(basis).sum(axis=0) for basis in (exact, learned))

    variance, slope, error = (np.array(probed[key][-n_axes:]) for key in ("variance", "slope", "slope_error"))
    active = variance >= DEAD_VARIANCE
    injective = probed["decoder_conditioning"] > _MIN_CONDITIONING

    def judge(j: int) -> tuple[str, str]:
        if not active[j]:
            return UNIDENTIFIED, "dead, since cells do not vary along it"
        if not injective:
            return UNIDENTIFIED, "the decoder is not injective"
        if in_exact[j] + in_learned[j] < _IN_SPAN:
            if in_exact[j] + in_learned[j] > 1 - _IN_SPAN:
                return UNIDENTIFIED, "only partly in the span of the prior's means"
            return UNIDENTIFIED, "no prior mean lies along it, so a sign or rotation is left free"
        if slope[j] < max(_MIN_SLOPE, 3 * error[j]):
            return UNIDENTIFIED, "held-out cells do not show that they follow the prior's means"
        if in_exact[j] >= _IN_SPAN:
            return EXACT, "in the span of the fixed means"
        return LINEAR, "in the span of the learned means"

    names = axis_names(n_axes)
    axes = pd.DataFrame(map(judge, range(n_axes)), names, ["status", "reason"])
    return Identifiability(
        axes=axes.assign(active=active, variance=variance, slope=np.where(means.any(axis=0), slope, np.nan)),
        directions=pd.DataFrame(exact, columns=names),
        rank=len(exact),
        conditioning=float(strengths[-1] / strengths[0]) if len(exact) else np.nan,
        rank_without_controls=len(_span(natural[fixed] - natural[fixed][:1])[0]),
        decoder_conditioning=probed["decoder_conditioning"],
        injective=injective,
        constraints=constraints,
        notes=notes,
    )


def _span(rows: np.ndarray, floor: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the rows' span, strongest first, and the singular values."""
    if not rows.any():
        return np.zeros((0, rows.shape[1])), np.zeros(0)
    _, values, basis = np.linalg.svd(rows, full_matrices=False)
    kept = values > max(floor, 1e-5 * values[0])
    return basis[kept], values[kept]
