"""Making a model's network from its design and its options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, get_args

import torch

from scident._arguments import require_choice, require_whole
from scident.module import ContrastiveModule
from scident.nn import GaussianHead, GeneLikelihood
from scident.train import seeded

if TYPE_CHECKING:
    from ._base import ScreenModel


def build(
    model: ScreenModel,
    kind: type[ContrastiveModule],
    gene_likelihood: GeneLikelihood | None,
    decoder: str,
    seed: int | None,
    **options: Any,
) -> GeneLikelihood:
    """Check what all models are given, set ``seed`` and ``module``, and return the likelihood."""
    design = model.design
    n_latent = options["n_background_latent"] + options["n_salient_latent"]
    likelihood = gene_likelihood or ("gaussian" if design.continuous else "nb")
    require_choice("gene_likelihood", likelihood, get_args(GeneLikelihood))
    require_choice("decoder", decoder, ("piecewise", "linear"))
    if (likelihood == "gaussian") != design.continuous:
        raise ValueError(
            f"gene_likelihood={likelihood!r} does not suit the data. Set up with "
            f"continuous={not design.continuous}, or leave gene_likelihood out."
        )
    # In a model of groups, a cell has only one part of the salient block.
    if not design.control:
        n_latent -= options["n_salient_latent"] - options["n_salient_latent"] // len(design.labels)
    if n_latent > min(options["n_hidden"], len(design.genes)):
        raise ValueError(
            f"The two blocks have {n_latent} axes together, but with {len(design.genes)} genes and "
            f"n_hidden={options['n_hidden']} the decoder could not tell all the axes apart. Lower the "
            "latent sizes."
        )
    model.seed = int(torch.randint(2**31, ())) if seed is None else seed
    model._seed_was_drawn = seed is None
    require_whole(0, seed=model.seed)
    with seeded(model.seed):
        model.module = kind(
            n_genes=len(design.genes),
            gene_likelihood=likelihood,
            linear_decoder=decoder == "linear",
            n_levels=[len(levels) for levels in design.levels.values()],
            n_continuous=len(design.scales),
            n_labels=len(design.labels),
            discriminator=model.objective.adversarial,
            **options,
        )
    if isinstance(model.module.head, GaussianHead) and design.moments is not None:
        model.module.head.scale.copy_(torch.tensor(design.moments[1]))
    return likelihood
