"""Steps before the model."""

from ._select_genes import select_genes

__all__ = ["select_genes"]
