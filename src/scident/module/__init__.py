"""From tensors to named loss terms."""

from ._batch import Batch
from ._contrastive import ContrastiveModule, Terms

__all__ = ["Batch", "ContrastiveModule", "Terms"]
