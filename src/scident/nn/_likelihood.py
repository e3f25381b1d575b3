"""The decoder's last layer together with the count likelihood."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ._count_loops import nb_slopes, poisson_slopes
from ._rows import Rows, SparseRows

GeneLikelihood = Literal["nb", "poisson", "gaussian"]
Slopes = Callable[[Tensor, Rows, Tensor, Tensor | None], tuple[Tensor, Tensor]]

# Past 10,000 the negative binomial is Poisson for any real count, and float32 loses the difference.
_LOG_SHAPE_RANGE = (-9.2, 9.2)


class CountHead(nn.Module):
    r"""Counts with mean :math:`\ell \exp(W h + b)` for a size factor :math:`\ell` and hidden units :math:`h`.

    Parameters
    ----------
    n_hidden
        Length of :math:`h`.
    n_genes
        Length of :math:`b`.
    gene_likelihood
        Poisson, or negative binomial with variance :math:`\mu + \mu^2 / r` and one shape :math:`r` per gene.
    learn_shape
        Whether :math:`r` is trained.

    Attributes
    ----------
    programmes
        Further rows of :math:`W`, which come first and are not trained; or ``None``.
    """

    programmes: Tensor | None

    def __init__(
        self, n_hidden: int, n_genes: int, gene_likelihood: GeneLikelihood, learn_shape: bool = True
    ):
        super().__init__()
        # The bias is the last row, which makes it part of the same matrix products as the weights.
        self.weight = nn.Parameter(torch.empty(n_hidden + 1, n_genes).uniform_(-1, 1) / n_hidden**0.5)
        self.log_shape = nn.Parameter(torch.zeros(n_genes), learn_shape) if gene_likelihood == "nb" else None
        self.register_buffer("programmes", None)

    def rows(self) -> Tensor:
        """Return all rows of :math:`W`, and then :math:`b`."""
        return self.weight if self.programmes is None else torch.cat([self.programmes, self.weight])

    def start_from(self, mean_count: Tensor, mean_expression: Tensor) -> None:
        """Start at each gene's mean count."""
        self.weight[-1].copy_(mean_count.log())

    def bounded_log_shape(self) -> Tensor | None:
        """Return :math:`\\log r` as the likelihood uses it, or ``None`` for Poisson."""
        return None if self.log_shape is None else self.log_shape.clamp(*_LOG_SHAPE_RANGE)

    def log_rate(self, hidden: Tensor, genes: Tensor | slice = slice(None)) -> Tensor:
        """Return :math:`W h + b`, the log of the mean at size 1."""
        rows = self.rows()[:, genes]
        return hidden @ rows[:-1] + rows[-1]

    def mean(self, hidden: Tensor) -> Tensor:
        """Return the expected counts at size 1."""
        return self.log_rate(hidden).exp()

    def forward(self, hidden: Tensor, counts: Rows, log_size: Tensor) -> Tensor:
        """Return each cell's negative log likelihood, by the plain formula in double precision."""
        log_mean = (self.log_rate(hidden) + log_size[:, None]).double()
        dense = counts.to_dense().double()
        log_shape = self.bounded_log_shape()
        return _plain_loss(log_mean, dense, None if log_shape is None else log_shape.double()).sum(1).float()

    def group_losses(
        self, hidden: Tensor, counts: Rows, log_size: Tensor, sizes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the mean negative log likelihood of each run of cells, and their gradients' Gram matrix.

        This is the training path. The gradients are those of :math:`W` and :math:`b`. They are kept for
        the backward pass, so the Gram matrix, which MGDA needs, costs no further matrix product.
        With gradients turned off it is zero.
        """
        weight = self.rows() if torch.is_grad_enabled() else self.rows().detach()
        shapes = self.bounded_log_shape()
        options = sizes, self._slopes(counts), len(self.weight)
        return _GroupLosses.apply(hidden, weight, shapes, counts, log_size, *options)

    def _slopes(self, counts: Rows) -> Slopes:
        return cpu_slopes if isinstance(counts, SparseRows) else torch_slopes

    def sample(self, hidden: Tensor, log_size: Tensor) -> Tensor:
        """Draw counts."""
        mean = torch.exp(self.log_rate(hidden) + log_size[:, None])
        if (log_shape := self.bounded_log_shape()) is not None:
            mean = mean * torch.distributions.Gamma(log_shape.exp(), log_shape.exp()).sample(mean.shape[:1])
        return torch.poisson(mean)


def _plain_loss(log_mean: Tensor, counts: Tensor, log_shape: Tensor | None) -> Tensor:
    """Return the negative log likelihood of each count."""
    factorial = torch.lgamma(counts + 1)
    if log_shape is None:
        return log_mean.exp() - counts * log_mean + factorial
    shape = log_shape.exp()
    u = log_mean - log_shape
    rising = torch.lgamma(counts + shape) - torch.lgamma(shape)
    return (counts + shape) * softplus(u) - counts * u - rising + factorial


def torch_slopes(
    logits: Tensor, counts: Rows, log_size: Tensor, log_shape: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and its gradient in the log shapes; overwrite ``logits`` with their gradient."""
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_() for t in (logits, log_shape) if t is not None]
        shape = None if log_shape is None else inputs[1].double()
        loss = _plain_loss(inputs[0] + log_size[:, None], counts.to_dense(), shape).sum()
        slopes = torch.autograd.grad(loss, inputs)
    logits.copy_(slopes[0])
    return loss.detach().float(), torch.zeros_like(logits[0]) if log_shape is None else slopes[1]


def cpu_slopes(
    logits: Tensor, counts: Rows, log_size: Tensor, log_shape: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Do the work of :func:`torch_slopes` in one pass, with a closed-form gradient."""
    assert isinstance(counts, SparseRows)
    arrays = [*counts.arrays(), log_size.numpy(), logits.numpy()]
    shape_slope = torch.zeros_like(logits[0])
    if log_shape is None:
        return torch.tensor(poisson_slopes(*arrays)), shape_slope
    return torch.tensor(nb_slopes(*arrays, log_shape.detach().numpy(), shape_slope.numpy())), shape_slope


class _GroupLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        log_shape: Tensor | None,
        counts: Rows,
        log_size: Tensor,
        sizes: Sequence[int],
        compute: Slopes,
        n_trained: int,
    ) -> tuple[Tensor, Tensor]:
        hidden = pad(hidden, (0, 1), value=1.0)
        slopes = hidden @ weight
        layer = hidden.new_empty(len(sizes), *weight.shape)
        losses = []
        shape_slopes = []
        for group, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
            rows = counts.run(start, stop)
            loss, shape_slope = compute(slopes[start:stop], rows, log_size[start:stop], log_shape)
            losses.append(loss / (stop - start))
            shape_slopes.append(shape_slope / (stop - start))
            if weight.requires_grad:
                torch.mm(hidden[start:stop].T / (stop - start), slopes[start:stop], out=layer[group])
        ctx.save_for_backward(slopes, weight, layer, torch.stack(shape_slopes))
        ctx.sizes = sizes
        flat = layer[:, -n_trained:].flatten(1) if weight.requires_grad else layer.new_zeros(len(sizes), 1)
        gram = torch.stack([a @ b for a in flat for b in flat]).view(len(sizes), -1)
        ctx.mark_non_differentiable(gram)
        return torch.stack(losses), gram

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        slopes, weight, layer, shape_slopes = ctx.saved_tensors
        per_cell = torch.cat([(w / size).expand(size) for w, size in zip(upstream, ctx.sizes, strict=True)])
        mixed = layer[0] * upstream[0]
        for w, part in zip(upstream[1:], layer[1:], strict=True):
            mixed.addcmul_(part, w)
        return (
            (slopes @ weight[:-1].T) * per_cell[:, None],
            mixed if ctx.needs_input_grad[1] else None,
            upstream @ shape_slopes if ctx.needs_input_grad[2] else None,
            *[None] * 5,
        )
