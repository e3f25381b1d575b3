"""The stage of a run that reads the trained model: the maps, and where on them each target acts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from anndata import AnnData

from scident import tl
from scident._keys import CONTROL_GUIDE
from scident.report import Results

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

# Each takes about a second, so a run asks where only so many targets act.
_MAX_TARGETS = 100


def with_places(results: Results, adata: AnnData, model: MOCOcVAE, say: Callable[[str], None]) -> Results:
    """Map the cells, and test where the targets act. In a large screen, only the likeliest hits are."""
    say("Mapping the cells")
    tl.maps(adata)
    say("Finding where each target acts")
    pvalues = results.hits["pvalue"][results.hits["status"] != CONTROL_GUIDE]
    chosen = None
    if pvalues.count() > _MAX_TARGETS:
        chosen = [*pvalues.nsmallest(_MAX_TARGETS).index]
        results.audit.notes.append(
            f"Only the {_MAX_TARGETS} targets with the most evidence of an effect were tested for acting in "
            "some cells. tl.heterogeneity tests any."
        )
    return replace(
        results, heterogeneity=tl.heterogeneity(adata, model, perturbations=chosen, fdr=results.fdr)
    )
