"""Linear models, as scikit-learn estimators. Each reads an AnnData with ``fit_anndata`` and ``embed``."""

from ._contrastive import ContrastivePCA
from ._fixed_means import FixedMeansFactorAnalysis
from ._multi_study import MultiStudyFactorAnalysis
from ._probabilistic import ProbabilisticContrastivePCA

__all__ = [
    "ContrastivePCA",
    "FixedMeansFactorAnalysis",
    "MultiStudyFactorAnalysis",
    "ProbabilisticContrastivePCA",
]
