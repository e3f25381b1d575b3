"""The scvi-tools model classes."""

from scident.train import VARIANTS, Objective

from ._mococvae import MOCOcVAE
from ._report import FitReport

__all__ = ["VARIANTS", "FitReport", "MOCOcVAE", "Objective"]
