"""Scores of embeddings, as functions of arrays."""

from ._clustering import ari, asw, nmi
from ._correlation import cmcc, correlations, delta_mcc, linear_correlations, linear_mcc, mcc
from ._leakage import N_FOLDS, label_leakage

__all__ = [
    "N_FOLDS",
    "ari",
    "asw",
    "cmcc",
    "correlations",
    "delta_mcc",
    "label_leakage",
    "linear_correlations",
    "linear_mcc",
    "mcc",
    "nmi",
]
