"""Figures. Each function draws one panel on ``ax``, or in a new figure, and returns the axes."""

from ._agreement import axis_agreement
from ._audit import audit
from ._calibration import calibration
from ._counterfactual import counterfactual
from ._doses import dose_response
from ._effects import hits, interactions
from ._enrichment import enrichment
from ._genes import genes, signatures, volcano
from ._groups import abundance, groups
from ._guide_assignment import guide_assignment
from ._guides import guides, responders
from ._mix import mix
from ._perturbations import perturbation_axes
from ._programmes import compare_programmes, programme_genes, programmes
from ._replicates import pseudobulk, replicates
from ._time_course import time_course
from ._training import training_curves
from ._trust import trust

__all__ = [
    "abundance",
    "audit",
    "axis_agreement",
    "calibration",
    "compare_programmes",
    "counterfactual",
    "dose_response",
    "enrichment",
    "genes",
    "groups",
    "guide_assignment",
    "guides",
    "hits",
    "interactions",
    "mix",
    "perturbation_axes",
    "programme_genes",
    "programmes",
    "pseudobulk",
    "replicates",
    "responders",
    "signatures",
    "time_course",
    "training_curves",
    "trust",
    "volcano",
]
