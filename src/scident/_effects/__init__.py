"""What each perturbation did, from the counts. Nothing here reads a model's weights."""

from ._distance import DistanceTest
from ._genes import Units, gene_tests
from ._response import held_out_scores, responder_probabilities

__all__ = ["DistanceTest", "Units", "gene_tests", "held_out_scores", "responder_probabilities"]
