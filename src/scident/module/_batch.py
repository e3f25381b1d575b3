"""What the module reads."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from scident.nn import SparseRows


class Batch(NamedTuple):
    """A minibatch of cells.

    Attributes
    ----------
    counts
        Raw counts.
    expression
        ``log1p(count / size)``, for the encoders. It shares the layout of ``counts``.
    log_size
        Log of the size factor over its median at setup.
    categories, continuous
        Covariates, as level codes and standardised values, with the batch first.
    labels
        Position of each cell's label among the model's, or -1.
    perturbed
        1 for a cell with a salient latent, and 0 for a control.
    """

    counts: SparseRows
    expression: SparseRows
    log_size: Tensor
    categories: Tensor
    continuous: Tensor
    labels: Tensor
    perturbed: Tensor

    def to(self, device: torch.device) -> Batch:
        """Move every tensor."""
        if device == self.log_size.device:
            return self
        counts = SparseRows(*(part.to(device) for part in self.counts))
        expression = counts._replace(values=self.expression.values.to(device))
        return Batch(counts, expression, *(part.to(device) for part in self[2:]))
