"""Figures. Each function returns a matplotlib figure, and fits nothing."""

from ._agreement import axis_agreement
from ._effects import calibration, hits, interactions
from ._enrichment import enrichment
from ._genes import counterfactual, genes, volcano
from ._guide_assignment import guide_assignment
from ._guides import guides
from ._perturbations import perturbation_axes
from ._programmes import compare_programmes, programme_genes, programmes
from ._quality import audit, responders, trust
from ._training import training_curves

__all__ = [
    "audit",
    "axis_agreement",
    "calibration",
    "compare_programmes",
    "counterfactual",
    "enrichment",
    "genes",
    "guide_assignment",
    "guides",
    "hits",
    "interactions",
    "perturbation_axes",
    "programme_genes",
    "programmes",
    "responders",
    "training_curves",
    "trust",
    "volcano",
]
