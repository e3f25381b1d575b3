"""The scvi-tools model classes."""

from scident._frame import Frame
from scident.train import VARIANTS, Objective

from ._identifiability import Identifiability
from ._mococvae import MOCOcVAE
from ._multi_group import MultiGroupVAE
from ._report import FitReport
from ._sizes import LatentSizes

__all__ = [
    "VARIANTS",
    "FitReport",
    "Frame",
    "Identifiability",
    "LatentSizes",
    "MOCOcVAE",
    "MultiGroupVAE",
    "Objective",
]
