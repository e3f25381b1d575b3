"""The decoder's last layer together with the count likelihood."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ._count_loops import nb_slopes, poisson_slopes
from ._rows import Rows, SparseRows, send
from ._threads import side_by_side

GeneLikelihood = Literal["nb", "poisson", "gaussian"]
Slopes = Callable[[Tensor, Rows, Tensor, Tensor | None], tuple[Tensor, Tensor]]
GroupSlopes = Callable[[Tensor, Rows, Tensor, Tensor | None, list[slice]], tuple[Tensor, Tensor]]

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
        weight = self.weight if torch.is_grad_enabled() else self.weight.detach()
        weights = weight, self.bounded_log_shape(), self.programmes
        return _GroupLosses.apply(hidden, *weights, counts, log_size, sizes, self._slopes(counts))

    def _slopes(self, counts: Rows) -> GroupSlopes:
        return cpu_slopes if isinstance(counts, SparseRows) else partial(group_by_group, torch_slopes)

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


def group_by_group(
    compute: Slopes,
    logits: Tensor,
    counts: Rows,
    log_size: Tensor,
    log_shape: Tensor | None,
    groups: list[slice],
) -> tuple[Tensor, Tensor]:
    """Apply a function such as :func:`torch_slopes` to each run of cells, and stack what it returns."""
    results = [compute(logits[g], counts.run(g.start, g.stop), log_size[g], log_shape) for g in groups]
    losses, shape_slopes = zip(*results, strict=True)
    return torch.stack(losses), torch.stack(shape_slopes)


def cpu_slopes(
    logits: Tensor, counts: Rows, log_size: Tensor, log_shape: Tensor | None, groups: list[slice]
) -> tuple[Tensor, Tensor]:
    """Do the work of :func:`torch_slopes` for each group in one pass, with a closed-form gradient."""
    assert isinstance(counts, SparseRows)
    n_parts = -(-torch.get_num_threads() // len(groups))
    shape_slopes = np.zeros((len(groups), n_parts, logits.shape[1]), np.float32)
    rows = logits.numpy()
    sizes = log_size.numpy()
    shapes = None if log_shape is None else log_shape.detach().numpy()
    tasks = []
    for group, slopes in zip(groups, shape_slopes, strict=True):
        ends = [group.start + (group.stop - group.start) * k // n_parts for k in range(n_parts + 1)]
        for (start, stop), slope in zip(pairwise(ends), slopes, strict=True):
            offsets = counts.offsets[start : stop + 1]
            part = offsets, counts.genes, counts.values, sizes[start:stop], rows[start:stop]
            tasks.append(
                partial(poisson_slopes, *part) if shapes is None else partial(nb_slopes, *part, shapes, slope)
            )
    losses = np.reshape(side_by_side(tasks), (len(groups), n_parts)).sum(axis=1)
    return torch.from_numpy(losses.astype(np.float32)), torch.from_numpy(shape_slopes.sum(axis=1))


class _GroupLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        log_shape: Tensor | None,
        programmes: Tensor | None,
        counts: Rows,
        log_size: Tensor,
        sizes: Sequence[int],
        compute: GroupSlopes,
    ) -> tuple[Tensor, Tensor]:
        rows = weight if programmes is None else torch.cat([programmes, weight])
        hidden = pad(hidden, (0, 1), value=1.0)
        slopes = hidden @ rows
        groups = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        losses, shape_slopes = compute(slopes, counts, log_size, log_shape, groups)
        layer = hidden.new_empty(len(sizes), *weight.shape) if weight.requires_grad else None
        if layer is None:
            gram = hidden.new_zeros(len(sizes), len(sizes))
        else:
            trained = hidden[:, -len(weight) :].T
            for group, size, part in zip(groups, sizes, layer, strict=True):
                part.addmm_(trained[:, group], slopes[group], beta=0, alpha=1 / size)
            flat = layer.flatten(1)
            gram = flat @ flat.T
        n_cells = send(torch.tensor(sizes), hidden.device)
        ctx.save_for_backward(slopes, rows, layer, shape_slopes, n_cells)
        ctx.mark_non_differentiable(gram)
        return losses / n_cells, gram

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        slopes, rows, layer, shape_slopes, n_cells = ctx.saved_tensors
        shares = upstream / n_cells
        per_cell = shares.repeat_interleave(n_cells, output_size=len(slopes))
        return (
            ((rows[:-1] @ slopes.T) * per_cell).T.contiguous(),
            (upstream @ layer.flatten(1)).view(layer.shape[1:]) if ctx.needs_input_grad[1] else None,
            shares @ shape_slopes if ctx.needs_input_grad[2] else None,
            *[None] * 5,
        )
