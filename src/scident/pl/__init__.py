"""Figures. Each function draws one panel on ``ax``, or in a new figure, and returns the axes."""

from ._agreement import axis_agreement
from ._audit import audit
from ._calibration import calibration
from ._cells import cells, heterogeneity, shifts
from ._cis import chromosome_loss, locus
from ._counterfactual import counterfactual
from ._doses import dose_response
from ._effects import hits, interactions
from ._enrichment import enrichment
from ._fitness import fitness
from ._genes import genes, signatures, volcano
from ._groups import abundance, groups
from ._guide_assignment import guide_assignment
from ._guides import guides, responders, working_guides
from ._mix import mix
from ._network import network
from ._perturbations import perturbation_axes
from ._power import power, power_curves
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
    "cells",
    "chromosome_loss",
    "compare_programmes",
    "counterfactual",
    "dose_response",
    "enrichment",
    "fitness",
    "genes",
    "groups",
    "guide_assignment",
    "guides",
    "heterogeneity",
    "hits",
    "interactions",
    "locus",
    "mix",
    "network",
    "perturbation_axes",
    "power",
    "power_curves",
    "programme_genes",
    "programmes",
    "pseudobulk",
    "replicates",
    "responders",
    "shifts",
    "signatures",
    "time_course",
    "training_curves",
    "trust",
    "volcano",
    "working_guides",
]
