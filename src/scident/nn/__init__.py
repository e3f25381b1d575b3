"""Encoders, the decoder, the likelihoods, and the kernel statistics of the constraints."""

from ._decoder import Decoder
from ._dependence import MIN_CELLS, Estimator, cka, hsic
from ._discriminator import Discriminator
from ._encoder import Encoder
from ._gaussian import GaussianHead
from ._kernels import Kernel
from ._likelihood import CountHead, GeneLikelihood
from ._mmd import squared_mmd
from ._posterior import Gaussian
from ._prior import LabelPrior
from ._reading import Reader
from ._rows import DenseRows, Rows, SparseRows, send

__all__ = [
    "MIN_CELLS",
    "CountHead",
    "Decoder",
    "DenseRows",
    "Discriminator",
    "Encoder",
    "Estimator",
    "Gaussian",
    "GaussianHead",
    "GeneLikelihood",
    "Kernel",
    "LabelPrior",
    "Reader",
    "Rows",
    "SparseRows",
    "cka",
    "hsic",
    "send",
    "squared_mmd",
]
