"""HSIC and CKA: how much two sets of coordinates of the same cells depend on each other."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from ._kernels import Kernel, kernel_matrix

Estimator = Literal["unbiased", "biased"]

MIN_CELLS = 4


def _centred(x: Tensor, kernel: Kernel, estimator: Estimator) -> Tensor:
    """Return a flat vector whose inner product with another's is their HSIC."""
    k, n = kernel_matrix(x, kernel), len(x)
    if estimator == "biased":
        means = k.mean(0)
        return (k - means - means[:, None] + means.mean()).flatten() / (n - 1)
    sums = k.sum(0) - k.diagonal()
    margin = sums / (n - 2) - sums.sum() / (2 * (n - 1) * (n - 2))
    return (k - margin - margin[:, None]).fill_diagonal_(0).flatten() / (n * (n - 3)) ** 0.5


def hsic(x: Tensor, y: Tensor, kernel: Kernel = "linear", estimator: Estimator = "unbiased") -> Tensor:
    r"""Return the Hilbert-Schmidt independence criterion of paired rows, of which there must be four or more.

    ``"unbiased"`` is the U-centred estimator, with mean zero under independence. ``"biased"`` is
    :math:`\mathrm{tr}(KHLH) / (n - 1)^2` as in Lopez et al. 2024, whose mean grows with the dimension.
    """
    return _centred(x, kernel, estimator) @ _centred(y, kernel, estimator)


def cka(x: Tensor, y: Tensor, kernel: Kernel = "linear", estimator: Estimator = "unbiased") -> Tensor:
    r"""Return :math:`\mathrm{HSIC}(x, y) / \sqrt{\mathrm{HSIC}(x, x)\,\mathrm{HSIC}(y, y)}`, or 0 for a constant.

    >>> import torch
    >>> x = torch.arange(12.0).view(6, 2)
    >>> round(float(cka(x, -3 * x)), 4)
    1.0
    """
    a, b = _centred(x, kernel, estimator), _centred(y, kernel, estimator)
    return (a @ b) * (a @ a + 1e-20).rsqrt() * (b @ b + 1e-20).rsqrt()
