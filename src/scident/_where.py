"""The stages of a run that read the trained model: the maps, and where on them each target acts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anndata import AnnData

from scident import tl
from scident._keys import CONTROL_GUIDE
from scident._labels import as_list
from scident._workers import say
from scident.report import Results

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

# Each takes about a second, so a run asks where only so many targets act.
_MAX_TARGETS = 100


def mapped(adata: AnnData, model: MOCOcVAE, **keys: Any) -> dict[str, Any]:
    """Embed and map the cells, and return the model's scores. ``keys`` are those of ``tl.evaluate``."""
    say("Mapping the cells")
    tl.embed(adata, model)
    tl.maps(adata)
    leaks = [*as_list(keys["label_keys"]), *as_list(model.design.replicate_key)]
    return {"trust": tl.trust(adata, model, keys=leaks), "scores": tl.evaluate(adata, model, **keys)}


def regions(results: Results, adata: AnnData, model: MOCOcVAE) -> dict[str, Any]:
    """Test where the targets act. In a large screen, only the likeliest hits are."""
    say("Finding where each target acts")
    pvalues = results.hits["pvalue"][results.hits["status"] != CONTROL_GUIDE]
    chosen = None
    if pvalues.count() > _MAX_TARGETS:
        chosen = [*pvalues.nsmallest(_MAX_TARGETS).index]
        results.audit.notes.append(
            f"Only the {_MAX_TARGETS} targets with the most evidence of an effect were tested for acting in "
            "some cells. tl.heterogeneity tests any."
        )
    return {"heterogeneity": tl.heterogeneity(adata, model, perturbations=chosen, fdr=results.fdr)}
