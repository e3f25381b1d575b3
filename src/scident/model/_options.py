"""Turning the model's arguments into checked values."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from scident._arguments import listing, require_choice
from scident._gene_names import gene_positions
from scident.train import VARIANTS, WITHOUT_LABELS, Objective


def read_objective(variant: str, prior: str, options: dict[str, Any]) -> Objective:
    """Return a variant's objective with the user's options, all of which must have an effect."""
    require_choice("variant", variant, VARIANTS)
    for name in options:
        require_choice("option", name, asdict(VARIANTS[variant]))
    if variant == "default" and prior == "standard":
        options = WITHOUT_LABELS | options
    objective = replace(VARIANTS[variant], **options)
    if unused := sorted(objective.unused() & set(options)):
        raise ValueError(
            f"{listing(unused)} would have no effect with independence={objective.independence!r}"
            + (" and penalty='total_correlation'" if objective.adversarial else "")
            + ". Leave it out, or change independence."
        )
    return objective


def read_shapes(nb_shape: ArrayLike, genes: list[str], gene_likelihood: str) -> list[float]:
    """Return a fixed negative binomial shape for each gene."""
    if gene_likelihood != "nb":
        raise ValueError(f"nb_shape has no effect with gene_likelihood={gene_likelihood!r}. Leave it out.")
    values = np.asarray(nb_shape, float)
    if isinstance(nb_shape, pd.Series):
        values = values[gene_positions(nb_shape.index, genes, "nb_shape lacks genes")]
    if values.shape not in ((), (len(genes),)) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"nb_shape needs one number above 0, or one for each of the {len(genes)} genes.")
    return np.broadcast_to(values, len(genes)).tolist()
