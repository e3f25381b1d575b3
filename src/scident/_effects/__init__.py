"""What each perturbation did, from the counts. Nothing here reads a model's weights."""

from ._abundance import Composition, composition
from ._composition_share import composition_share
from ._confounders import confounders
from ._differences import Differences, differences, heterogeneity
from ._directions import Contrasts, leading, read_out
from ._dose_drugs import BRACKETED, CURVE_COLUMNS, NO_TREND, NOT_BRACKETED, DoseStudy, Drug
from ._engine import Engine
from ._guides import evidence_without, guide_evidence, target_evidence
from ._pairs import pair_tests
from ._response import held_out_scores, responder_probabilities
from ._shuffles import shuffled

__all__ = [
    "BRACKETED",
    "CURVE_COLUMNS",
    "NOT_BRACKETED",
    "NO_TREND",
    "Composition",
    "Contrasts",
    "Differences",
    "DoseStudy",
    "Drug",
    "Engine",
    "composition",
    "composition_share",
    "confounders",
    "differences",
    "evidence_without",
    "guide_evidence",
    "held_out_scores",
    "heterogeneity",
    "leading",
    "pair_tests",
    "read_out",
    "responder_probabilities",
    "shuffled",
    "target_evidence",
]
