"""Kernel statistics on tensors."""

from ._dependence import MIN_CELLS, Estimator, cka, hsic
from ._kernels import Kernel
from ._loops import exp, in_loops, kernel
from ._mmd import squared_mmd

__all__ = ["MIN_CELLS", "Estimator", "Kernel", "cka", "exp", "hsic", "in_loops", "kernel", "squared_mmd"]
