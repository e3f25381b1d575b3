"""The scvi-tools model classes."""

from scident.train import VARIANTS, Objective

from ._design import Design
from ._frame import Frame
from ._identifiability import Identifiability
from ._mococvae import MOCOcVAE
from ._multi_group import MultiGroupVAE
from ._report import FitReport
from ._sizes import LatentSizes

__all__ = [
    "VARIANTS",
    "Design",
    "FitReport",
    "Frame",
    "Identifiability",
    "LatentSizes",
    "MOCOcVAE",
    "MultiGroupVAE",
    "Objective",
]
