"""Analyses of a screen and its model."""

from ._audit import Audit, audit
from ._counterfactual import counterfactual
from ._embed import embed
from ._evaluate import evaluate
from ._genes import genes
from ._hits import hits
from ._interactions import interactions
from ._programmes import Programmes, programmes
from ._responders import Responders, responders
from ._self_check import self_check
from ._stability import Stability, stability
from ._trust import trust

__all__ = [
    "Audit",
    "Programmes",
    "Responders",
    "Stability",
    "audit",
    "counterfactual",
    "embed",
    "evaluate",
    "genes",
    "hits",
    "interactions",
    "programmes",
    "responders",
    "self_check",
    "stability",
    "trust",
]
