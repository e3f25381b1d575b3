"""What each perturbation did, from the counts. Nothing here reads a model's weights."""

from ._abundance import MixTests, mix_tests
from ._cell_level import Comparison
from ._contexts import Differences, differences, heterogeneity
from ._directions import Contrasts, leading, read_out
from ._dose_drugs import BRACKETED, CURVE_COLUMNS, NO_TREND, NOT_BRACKETED, DoseStudy, Drug
from ._dose_hill import hill, hill_curves
from ._engine import Engine
from ._guides import evidence_without, guide_evidence, target_evidence
from ._mix import split_effects
from ._mixtures import shrunken
from ._pairs import pair_tests
from ._response import held_out_scores, responder_probabilities
from ._tails import qvalues

__all__ = [
    "BRACKETED",
    "CURVE_COLUMNS",
    "NOT_BRACKETED",
    "NO_TREND",
    "Comparison",
    "Contrasts",
    "Differences",
    "DoseStudy",
    "Drug",
    "Engine",
    "MixTests",
    "differences",
    "evidence_without",
    "guide_evidence",
    "held_out_scores",
    "heterogeneity",
    "hill",
    "hill_curves",
    "leading",
    "mix_tests",
    "pair_tests",
    "qvalues",
    "read_out",
    "responder_probabilities",
    "shrunken",
    "split_effects",
    "target_evidence",
]
