"""The options that tell the variants apart, and the loss that they define."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from scident._arguments import require_at_least, require_choice, require_fraction, require_positive
from scident.module import ContrastiveModule, Terms
from scident.nn import Estimator, Kernel, cka, hsic, squared_mmd

Weighting = Literal["equal", "mgda"]
Independence = Literal["none", "penalty", "constraint"]
Penalty = Literal["hsic", "total_correlation"]
Source = Literal["means", "samples"]

# Each constraint's place in the module's multipliers, and its rate of ascent. Alignment rises slowly:
# a large multiplier would also even out real differences in the groups' shares of cell types.
_MULTIPLIERS = {"cka": (0, 1.0), "mmd": (1, 50.0)}


@dataclass(frozen=True)
class Objective:
    """What training minimises.

    Attributes
    ----------
    weighting
        How the two groups' ELBOs are mixed: evenly, or by multiple-gradient descent.
    independence
        What keeps the blocks of perturbed cells independent: nothing, a fixed penalty, or a bound on CKA.
    independence_on
        Whether that looks at posterior means, which are what users get, or at posterior samples.
    kernel, estimator
        For CKA and HSIC. The biased estimator cannot reach a small bound at ten dimensions.
    cka_bound
        The constraint's bound.
    penalty, penalty_weight
        The fixed penalty.
    alignment_bound
        Bound on the squared MMD between the background means of controls and perturbed cells, or
        ``None`` for no alignment.
    salient_kl_weight
        Weight of the salient KL term. Under the standard prior, weak perturbations are not worth encoding
        at 1, so there the default variant uses 0.3.
    control_pull
        Weight that draws the salient means of controls to zero, which shows the encoder what to ignore.
        Under the standard prior the default variant uses 0.25.
    """

    weighting: Weighting = "mgda"
    independence: Independence = "constraint"
    independence_on: Source = "means"
    kernel: Kernel = "linear"
    estimator: Estimator = "unbiased"
    cka_bound: float = 0.01
    penalty: Penalty = "hsic"
    penalty_weight: float = 10.0
    alignment_bound: float | None = 0.002
    salient_kl_weight: float = 1.0
    control_pull: float = 0.08

    def __post_init__(self) -> None:
        choices = {
            "weighting": Weighting,
            "independence": Independence,
            "independence_on": Source,
            "kernel": Kernel,
            "estimator": Estimator,
            "penalty": Penalty,
        }
        for name, options in choices.items():
            require_choice(name, getattr(self, name), get_args(options))
        require_fraction(cka_bound=self.cka_bound)
        require_positive(penalty_weight=self.penalty_weight, salient_kl_weight=self.salient_kl_weight)
        require_at_least(0, control_pull=self.control_pull)
        if self.alignment_bound is not None:
            require_fraction(alignment_bound=self.alignment_bound)

    @property
    def adversarial(self) -> bool:
        """Whether a discriminator is trained."""
        return self.independence == "penalty" and self.penalty == "total_correlation"

    @property
    def bounds(self) -> dict[str, float]:
        """The constraints in force."""
        bounds = {
            "cka": self.cka_bound if self.independence == "constraint" else None,
            "mmd": self.alignment_bound,
        }
        return {name: bound for name, bound in bounds.items() if bound is not None}

    def unused(self) -> set[str]:
        """Name the options that the others leave without effect."""
        kernels = {"kernel", "estimator"}
        penalty = {"penalty", "penalty_weight"}
        if self.independence == "none":
            return {"independence_on", "cka_bound", *kernels, *penalty}
        if self.independence == "constraint":
            return penalty
        return {"cka_bound", *(kernels if self.adversarial else ())}

    def loss(
        self, module: ContrastiveModule, terms: Terms, sizes: Sequence[int], kl_weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of a step, and the values to record, of which ``"loss"`` is the one to monitor."""
        n_control = sizes[0]
        shared = terms.reconstruction + kl_weight * terms.kl_background
        salient = kl_weight * self.salient_kl_weight * terms.kl_salient
        pull = self.control_pull * terms.means[1][:n_control].square().sum(1).mean()
        weight = mgda_weight(terms.gram) if self.weighting == "mgda" else shared.new_full([], 0.5)
        loss = torch.lerp(shared[1] + salient, shared[0], weight) + pull
        with torch.no_grad():
            elbo = -terms.reconstruction - terms.kl_background
            record = {
                "reconstruction_loss": terms.reconstruction.mean(),
                "elbo_control": elbo[0],
                "elbo_perturbed": elbo[1] - terms.kl_salient,
                "loss": (self.salient_kl_weight * terms.kl_salient - elbo.sum()) / 2 + pull,
                "mgda_weight": weight,
            }

        source = terms.means if self.independence_on == "means" else terms.samples
        blocks = source[0][n_control:], source[1][n_control:]
        if module.discriminator is not None:
            record["total_correlation"], record["discriminator_loss"] = module.discriminator(*blocks)
            loss = loss + self.penalty_weight * record["total_correlation"] + record["discriminator_loss"]
        elif self.independence == "penalty":
            record["hsic"] = hsic(*blocks, self.kernel, self.estimator)
            loss = loss + self.penalty_weight * record["hsic"]
        measures = {
            "cka": lambda: cka(*blocks, self.kernel, self.estimator),
            "mmd": lambda: squared_mmd(terms.means[0][:n_control], terms.means[0][n_control:], terms.aligned),
        }
        return self._constrain(module, loss, record, measures)

    def _constrain(
        self,
        module: ContrastiveModule,
        loss: Tensor,
        record: dict[str, Tensor],
        measures: Mapping[str, Callable[[], Tensor]],
    ) -> tuple[Tensor, dict[str, Tensor]]:
        for name, bound in self.bounds.items():
            multiplier = record[f"{name}_multiplier"] = module.multipliers[_MULTIPLIERS[name][0]].clone()
            # A slack constraint needs no gradient. On a GPU, asking would cost more than it saves.
            with torch.set_grad_enabled(loss.requires_grad and (not loss.is_cpu or bool(multiplier > 0))):
                record[name] = measures[name]()
            loss = loss + multiplier * (record[name] - bound)
        return loss, record

    @torch.no_grad()
    def ascend(self, module: ContrastiveModule, values: Mapping[str, Tensor], factor: float = 1.0) -> None:
        """Take one step of projected gradient ascent on each multiplier, from its constraint's value."""
        for name, bound in self.bounds.items():
            slot, rate = _MULTIPLIERS[name]
            module.multipliers[slot].add_(values[name] - bound, alpha=factor * rate).clamp_(min=0)


def mgda_weight(gram: Tensor) -> Tensor:
    r"""Return the :math:`a \in [0, 1]` that minimises :math:`\lVert a g_c + (1 - a) g_p \rVert`.

    ``gram`` holds the inner products of :math:`g_c` and :math:`g_p`. Equal gradients give one half.

    >>> float(mgda_weight(torch.tensor([[1.0, 0.0], [0.0, 3.0]])))
    0.75
    """
    cc, cp, _, pp = gram.flatten().unbind()
    distance = cc + pp - 2 * cp
    return torch.where(distance > 1e-6 * (cc + pp), ((pp - cp) / distance).clamp(0, 1), 0.5)


_PUBLISHED = Objective(
    weighting="equal",
    independence="none",
    independence_on="samples",
    cka_bound=0.05,
    alignment_bound=None,
    control_pull=0.0,
)

# What the default variant changes under the standard prior, where only the counts speak for a weak signal.
WITHOUT_LABELS = {"salient_kl_weight": 0.3, "control_pull": 0.25}

VARIANTS = {
    "default": Objective(),
    "cVAE": replace(_PUBLISHED, independence="penalty", penalty="total_correlation", penalty_weight=1.0),
    "SO-cVAE": _PUBLISHED,
    "MO-cVAE": replace(_PUBLISHED, weighting="mgda"),
    "U-cVAE": replace(_PUBLISHED, independence="penalty"),
    "SO-CO-cVAE": replace(_PUBLISHED, independence="constraint"),
    "MO-CO-cVAE": replace(_PUBLISHED, weighting="mgda", independence="constraint"),
}
