"""HSIC and CKA: how much two sets of coordinates of the same cells depend on each other."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ._kernels import Kernel, kernel_matrix
from ._loops import WithSlopes, in_loops

Estimator = Literal["unbiased", "biased"]

MIN_CELLS = 4
_CONSTANT = 1e-20


def _hsic_matrix(x: Tensor, y: Tensor, kernel: Kernel, estimator: Estimator) -> Tensor:
    """Return the HSIC of each of ``x`` and ``y`` with each."""
    k = torch.stack([kernel_matrix(x, kernel), kernel_matrix(y, kernel)])
    n = len(x)
    if estimator == "unbiased":
        k.diagonal(dim1=1, dim2=2).zero_()
    per_row, per_total, scale = (
        (n - 2, (n - 1) * (n - 2), n * (n - 3)) if estimator == "unbiased" else (n, n**2, (n - 1) ** 2)
    )
    entries = k.flatten(1)
    rows = k.sum(2)
    totals = rows.sum(1)
    return (
        (entries[:, None] * entries).sum(2)
        - rows @ rows.T * (2 / per_row)
        + torch.outer(totals, totals) / per_total
    ) / scale


def hsic(x: Tensor, y: Tensor, kernel: Kernel = "linear", estimator: Estimator = "unbiased") -> Tensor:
    r"""Return the Hilbert-Schmidt independence criterion of paired rows, of which there must be four or more.

    ``"unbiased"`` is the U-centred estimator, with mean zero under independence. ``"biased"`` is
    :math:`\mathrm{tr}(KHLH) / (n - 1)^2` as in Lopez et al. 2024, whose mean grows with the dimension.
    """
    return _hsic_matrix(x, y, kernel, estimator)[0, 1]


def cka(x: Tensor, y: Tensor, kernel: Kernel = "linear", estimator: Estimator = "unbiased") -> Tensor:
    r"""Return :math:`\mathrm{HSIC}(x, y) / \sqrt{\mathrm{HSIC}(x, x)\,\mathrm{HSIC}(y, y)}`; 0 if constant.

    >>> x = torch.arange(12.0).view(6, 2)
    >>> round(float(cka(x, -3 * x)), 4)
    1.0
    """
    if kernel == "linear" and in_loops(x, y):
        return WithSlopes.apply(*_linear_cka(x.detach().numpy(), y.detach().numpy(), estimator), x, y)
    values = _hsic_matrix(x, y, kernel, estimator)
    return values[0, 1] * values.diagonal().clamp_min(_CONSTANT).rsqrt().prod()


def _linear_cka(x: np.ndarray, y: np.ndarray, estimator: Estimator) -> tuple[float, list[np.ndarray]]:
    """Return the value and its slopes, from covariances and with no matrix of cells by cells."""
    n, p = x.shape
    both = np.hstack([x, y], dtype=float)
    both -= both.sum(0) / n
    block = np.repeat(np.eye(2), [p, y.shape[1]], axis=0)
    products = both.T @ both
    lengths = both**2 @ block
    # Zeroing the kernels' diagonals leaves terms in the cells' squared lengths.
    diagonal = n / (n - 2) * lengths - lengths.sum(0) / ((n - 1) * (n - 2))
    diagonal *= estimator == "unbiased"
    values = block.T @ products**2 @ block - lengths.T @ diagonal
    own = np.maximum(values.diagonal(), _CONSTANT * n * n)
    factor = own.prod() ** -0.5
    value = values[0, 1] * factor
    mixing = np.array([[-value / own[0], factor], [factor, -value / own[1]]])
    slopes = both @ (products * (block @ mixing @ block.T)) - both * (diagonal @ mixing @ block.T)
    slopes = (2 * (slopes - slopes.sum(0) / n)).astype(np.float32)
    return value, [slopes[:, :p], slopes[:, p:]]
