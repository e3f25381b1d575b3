"""Steps before the model."""

from ._assign_guides import GuideAssignment, assign_guides
from ._cis_pairs import cis_pairs
from ._select_genes import select_genes

__all__ = ["GuideAssignment", "assign_guides", "cis_pairs", "select_genes"]
