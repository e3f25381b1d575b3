"""What the module reads."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from scident.nn import DenseRows, Rows, send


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
    aligned
        Each cell's stratum and group, which say whose backgrounds are compared, as in ``squared_mmd``.
    """

    counts: Rows
    expression: Rows
    log_size: Tensor
    categories: Tensor
    continuous: Tensor
    labels: Tensor
    perturbed: Tensor
    aligned: Tensor

    def run(self, start: int, stop: int) -> Batch:
        """Return a run of the cells, without copying them."""
        matrices = (rows.run(start, stop) for rows in (self.counts, self.expression))
        return Batch._make([*matrices, *(column[start:stop] for column in self[2:])])

    def to(self, device: torch.device) -> Batch:
        """Move every tensor. Off the CPU, the two matrices are dense."""
        if device == self.log_size.device:
            return self
        return Batch(self.counts.to(device), self.expression.to(device), *(send(x, device) for x in self[2:]))

    def halved(self) -> Batch:
        """Have the encoders take their first product in bfloat16, if the batch is dense."""
        if not isinstance(self.expression, DenseRows):
            return self
        return self._replace(expression=self.expression._replace(precision=torch.bfloat16))
