"""Two encoders and one decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from scvi.module.base import BaseModuleClass
from torch import Tensor
from torch.nn.functional import pad

from scident.nn import (
    CountHead,
    Decoder,
    Discriminator,
    Encoder,
    Gaussian,
    GaussianHead,
    GeneLikelihood,
    LabelPrior,
    Reader,
)

from ._batch import Batch

# Scaling genes up lets rare markers place rare cell types. Perturbations are subtler, and the noise of rare
# genes buries them.
_BACKGROUND_SCALING = 0.7
_SALIENT_SCALING = 0.5
# Counts are deep if the mean of log(1 + count), over the cells and the modelled genes, is above this.
_DEEP_EXPRESSION = 2.0


class Terms(NamedTuple):
    """The parts of a training step's loss. Pairs are (control, perturbed), and means over cells.

    Attributes
    ----------
    reconstruction, kl_background
        Pairs.
    kl_salient
        For the perturbed cells.
    gram
        Inner products of the two reconstruction losses' gradients in the decoder's last layer.
    means, samples
        (background, salient) for every cell, controls included.
    aligned
        As in the batch; ``None`` compares all controls with all perturbed cells.
    """

    reconstruction: Tensor
    kl_background: Tensor
    kl_salient: Tensor
    gram: Tensor
    means: tuple[Tensor, Tensor]
    samples: tuple[Tensor, Tensor]
    aligned: Tensor | None = None


class ContrastiveModule(BaseModuleClass):
    """The contrastive VAE. It computes loss terms and leaves their weights to the training plan.

    The Lagrange multipliers are kept here, as ``multipliers`` (independence, alignment), to be saved
    with the weights.
    """

    multipliers: Tensor

    def __init__(
        self,
        *,
        n_genes: int,
        n_background_latent: int,
        n_salient_latent: int,
        n_hidden: int,
        n_layers: int,
        gene_likelihood: GeneLikelihood,
        learn_shape: bool,
        n_levels: Sequence[int],
        n_continuous: int,
        n_labels: int,
        learn_prior: bool,
        discriminator: bool,
        mixture: bool = False,
        linear_decoder: bool = False,
        width: int | None = None,
    ):
        super().__init__()
        n_latent = n_background_latent + n_salient_latent
        width = width or min(n_hidden, n_genes)
        # Taking a perturbation out is harder than finding it, so the background encoder has one more layer.
        self.background_encoder = Encoder(
            n_genes, n_background_latent, n_hidden, n_layers + 1, _BACKGROUND_SCALING
        )
        self.salient_encoder = Encoder(n_genes, n_salient_latent, n_hidden, n_layers, _SALIENT_SCALING)
        self.prior = LabelPrior(n_labels, n_salient_latent, learn_prior)
        self.decoder = Decoder(n_latent, width, n_layers, n_levels, n_continuous, linear_decoder)
        self.head = (
            GaussianHead(width, n_genes)
            if gene_likelihood == "gaussian"
            else CountHead(width, n_genes, gene_likelihood, learn_shape)
        )
        self.discriminator = Discriminator(n_latent) if discriminator else None
        self.register_buffer("multipliers", torch.zeros(2))
        self.mixture = mixture
        self.reader: Reader | None = None

    def carry(self, weights: Tensor, reader: Reader) -> None:
        """Make the first salient axes programmes, whose ``weights`` are in natural logs, by genes."""
        self.head.programmes = weights.to(self.multipliers).clone()
        self.decoder.n_direct = len(weights)
        self.reader = reader.to(self.multipliers.device)

    @property
    def is_quick_to_train(self) -> bool:
        """Whether each salient mean is fixed, and the cells are on those axes before training.

        Continuous values and deep counts are too precise for high learning rates, so neither is quick.
        """
        encoder = self.salient_encoder
        is_deep = (encoder.gene_centre / encoder.gene_scale).mean() > _DEEP_EXPRESSION
        if isinstance(self.head, GaussianHead) or is_deep or self.prior.is_learned.any():
            return False
        placed = self.reader is not None or bool(encoder.anchor.any())
        return placed and encoder.gene_weight.requires_grad

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Make room for programmes, if the state has any, and load it."""
        reader = {
            name.removeprefix("reader."): x for name, x in state_dict.items() if name.startswith("reader.")
        }
        if reader:
            self.carry(state_dict["head.programmes"], Reader(**reader))
        return super().load_state_dict(state_dict, *arguments, **options)

    @torch.no_grad()
    def start_from(self, mean_count: Tensor, mean_expression: Tensor, variance: Tensor) -> None:
        """Start the decoder at each gene's mean count at size 1, and standardise the encoders' input."""
        self.head.start_from(mean_count, mean_expression)
        self.background_encoder.standardise(mean_expression, variance)
        self.salient_encoder.standardise(mean_expression, variance)

    def inference(self, batch: Batch) -> tuple[Gaussian, Gaussian]:
        """Return the background and salient posteriors, which do not depend on any label."""
        inputs = batch.expression, batch.log_size
        background = self.background_encoder(*inputs)
        salient = self.salient_encoder(*inputs)
        if self.reader is not None and len(self.reader.genes):
            salient = salient._replace(mean=salient.mean + self._read(background.mean, batch))
        return background, salient

    @torch.no_grad()
    def _read(self, background: Tensor, batch: Batch) -> Tensor:
        """Compare each cell's counts with those of a control that has its background."""
        assert self.reader is not None
        assert self.head.programmes is not None
        salient = background.new_zeros(len(background), self.prior.fixed_mean.shape[1])
        hidden = self.decoder(
            background, salient, batch.categories, batch.continuous, levels=self.reader.levels
        )
        genes = self.reader.genes
        log_shape = self.head.bounded_log_shape()
        salient[:, : self.decoder.n_direct] = self.reader(
            batch.counts.columns(genes),
            self.head.log_rate(hidden, genes) + batch.log_size[:, None],
            self.head.programmes[:, genes],
            0.0 if log_shape is None else (-log_shape[genes]).exp(),
        )
        return salient

    def generative(self, background: Tensor, salient: Tensor, batch: Batch) -> Tensor:
        """Return the decoder's last hidden layer, with the salient latent of controls set to zero."""
        return self.decoder(
            background, salient * batch.perturbed[:, None], batch.categories, batch.continuous
        )

    def forward(self, batch: Batch, sizes: Sequence[int]) -> Terms:
        """Return the loss terms of a batch of ``sizes[0]`` controls and then ``sizes[1]`` perturbed cells."""
        background, salient = self.inference(batch)
        z, kl_background = background.draw_and_kl(sizes)
        prior, of_state = self.salient_prior(salient.mean, batch)
        s, kl_salient = salient.draw_and_kl(sizes, prior)
        samples = z, s
        hidden = self.generative(*samples, batch)
        reconstruction, gram = self.head.group_losses(hidden, batch.counts, batch.log_size, sizes)
        return Terms(
            reconstruction=reconstruction,
            kl_background=kl_background,
            kl_salient=kl_salient[1] + of_state[sizes[0] :].mean(),
            gram=gram,
            means=(background.mean, salient.mean),
            samples=samples,
            aligned=batch.aligned,
        )

    def cell_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each cell's reconstruction loss, from one posterior draw, and its KL divergence."""
        background, salient = self.inference(batch)
        hidden = self.generative(background.sample(), salient.sample(), batch)
        kl = background.kl() + batch.perturbed * self._salient_kl(salient, batch)
        return self.head(hidden, batch.counts, batch.log_size), kl

    def _salient_kl(self, salient: Gaussian, batch: Batch) -> Tensor:
        prior, of_state = self.salient_prior(salient.mean, batch)
        return salient.kl(prior) + of_state

    def salient_prior(self, means: Tensor, batch: Batch) -> tuple[Gaussian, Tensor]:
        """Return each cell's prior, and what not knowing its state adds to its divergence from that."""
        prior = self.prior(batch.labels)
        if not self.mixture or self.reader is None:
            return prior, torch.zeros_like(batch.log_size)
        centre, divergence = self.reader.mix(means.detach())
        return prior._replace(mean=centre), divergence

    def prior_means(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prior's fixed means, and how many of the cells with these labels have each."""
        if not self.mixture or self.reader is None:
            return self.prior.fixed_mean, torch.bincount(labels, minlength=len(self.prior.fixed_mean))
        spare = self.prior.fixed_mean.shape[1] - self.decoder.n_direct
        return pad(self.reader.states, (0, spare)), self.reader.shares * len(labels)
