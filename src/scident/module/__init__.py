"""From tensors to named loss terms."""

from ._batch import Batch
from ._contrastive import ContrastiveModule, Terms
from ._groups import MultiGroupModule
from ._query import QueryModule

__all__ = ["Batch", "ContrastiveModule", "MultiGroupModule", "QueryModule", "Terms"]
