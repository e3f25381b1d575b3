"""Analyses of a screen and its model."""

from ._abundance import abundance
from ._audit import Audit, audit
from ._cis import Cis, chromosome_loss, cis
from ._comparison import Comparison, compare_programmes
from ._counterfactual import counterfactual
from ._dose_response import dose_response
from ._dose_result import DoseResponse
from ._embed import embed
from ._enrichment import enrichment
from ._evaluate import evaluate
from ._fitness import fitness
from ._genes import genes
from ._guides import Guides, guides
from ._heterogeneity import Heterogeneity, heterogeneity
from ._hits import hits
from ._inputs import plan, prepare
from ._interactions import interactions
from ._maps import maps
from ._network import network
from ._power import Power, power, power_curves
from ._programme_result import Programmes
from ._programmes import programmes
from ._proteins import has_proteins, proteins
from ._pseudobulk import pseudobulk
from ._replicates import Replicates, replicates
from ._responders import Responders, responders
from ._self_check import self_check
from ._shifts import shifts
from ._signatures import signatures
from ._stability import Stability, stability
from ._time_course import TimeCourse, time_course
from ._trust import trust
from ._working_guides import WorkingGuides, working_guides

__all__ = [
    "Audit",
    "Cis",
    "Comparison",
    "DoseResponse",
    "Guides",
    "Heterogeneity",
    "Power",
    "Programmes",
    "Replicates",
    "Responders",
    "Stability",
    "TimeCourse",
    "WorkingGuides",
    "abundance",
    "audit",
    "chromosome_loss",
    "cis",
    "compare_programmes",
    "counterfactual",
    "dose_response",
    "embed",
    "enrichment",
    "evaluate",
    "fitness",
    "genes",
    "guides",
    "has_proteins",
    "heterogeneity",
    "hits",
    "interactions",
    "maps",
    "network",
    "plan",
    "power",
    "power_curves",
    "prepare",
    "programmes",
    "proteins",
    "pseudobulk",
    "replicates",
    "responders",
    "self_check",
    "shifts",
    "signatures",
    "stability",
    "time_course",
    "trust",
    "working_guides",
]
