"""Kernel statistics on tensors."""

from ._dependence import MIN_CELLS, Estimator, cka, hsic
from ._kernels import Kernel, kernel_matrix, rbf_kernel
from ._mmd import squared_mmd

__all__ = ["MIN_CELLS", "Estimator", "Kernel", "cka", "hsic", "kernel_matrix", "rbf_kernel", "squared_mmd"]
