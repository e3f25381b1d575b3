"""Kernel statistics on tensors."""

from ._dependence import MIN_CELLS, Estimator, cka, hsic
from ._kernels import Kernel
from ._mmd import squared_mmd

__all__ = ["MIN_CELLS", "Estimator", "Kernel", "cka", "hsic", "squared_mmd"]
