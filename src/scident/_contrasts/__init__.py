"""Comparing groups of cells with matched controls. Nothing here reads a model's weights."""

from ._distance import DistanceTest
from ._genes import Units, gene_tests
from ._matching import Matching, dense, membership
from ._response import held_out_scores, responder_probabilities
from ._screen import Screen
from ._space import Space

__all__ = [
    "DistanceTest",
    "Matching",
    "Screen",
    "Space",
    "Units",
    "dense",
    "gene_tests",
    "held_out_scores",
    "membership",
    "responder_probabilities",
]
