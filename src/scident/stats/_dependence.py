"""HSIC and CKA: how much two sets of coordinates of the same cells depend on each other."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from ._kernels import Kernel, kernel_matrix

Estimator = Literal["unbiased", "biased"]

MIN_CELLS = 4


def _hsic_matrix(x: Tensor, y: Tensor, kernel: Kernel, estimator: Estimator) -> Tensor:
    """Return the HSIC of each of ``x`` and ``y`` with each."""
    k, n = torch.stack([kernel_matrix(x, kernel), kernel_matrix(y, kernel)]), len(x)
    if estimator == "unbiased":
        k.diagonal(dim1=1, dim2=2).zero_()
    per_row, per_total, scale = (
        (n - 2, (n - 1) * (n - 2), n * (n - 3)) if estimator == "unbiased" else (n, n**2, (n - 1) ** 2)
    )
    entries, rows = k.flatten(1), k.sum(2)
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
    values = _hsic_matrix(x, y, kernel, estimator)
    return values[0, 1] * values.diagonal().clamp_min(1e-20).rsqrt().prod()
