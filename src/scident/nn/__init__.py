"""Encoders, the decoder and the likelihoods."""

from ._decoder import Decoder
from ._discriminator import Discriminator
from ._encoder import Encoder
from ._gaussian import GaussianHead
from ._likelihood import CountHead, GeneLikelihood
from ._posterior import Gaussian
from ._prior import LabelPrior
from ._rows import DenseRows, Rows, SparseRows, send

__all__ = [
    "CountHead",
    "Decoder",
    "DenseRows",
    "Discriminator",
    "Encoder",
    "Gaussian",
    "GaussianHead",
    "GeneLikelihood",
    "LabelPrior",
    "Rows",
    "SparseRows",
    "send",
]
