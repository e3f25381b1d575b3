"""The programmes of two screens that were fitted apart, matched one to one."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd
from scipy import optimize, stats

from scident._arguments import listing, require_rate
from scident._frame import SURE, Frame

from ._inputs import is_model
from ._programme_result import Programmes, with_arrows

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

FrameSource: TypeAlias = "Frame | Programmes | MOCOcVAE | str | os.PathLike[str]"

_MIN_GENES = 10
_LEADING_GENES = 6
_STATISTICS = ["correlation", "n_overlap", "n_genes_a", "n_genes_b", "pvalue"]


@dataclass(frozen=True)
class Comparison:
    """The programmes of two screens, ``a`` and ``b``.

    Attributes
    ----------
    matches
        A row for each shared pair, ``programme_a`` and ``programme_b``, and for each other programme.

        ``status``
            ``shared``, ``only in a`` or ``only in b``; or ``not comparable`` if the other screen measured
            none of the programme's sure genes.
        ``closest``
            For a programme with no partner, the other screen's most similar one. The numbers are that pair's.
        ``correlation``
            The correlation of the genes' weights. If it is negative, the two screens move the same genes in
            opposite directions.
        ``n_genes_a``, ``n_genes_b``, ``n_overlap``
            The sure genes of each, and those of both whose directions agree with the correlation's sign.
        ``pvalue``
            The chance of such an overlap if genes, and their directions, were drawn at random. It is not
            adjusted for the number of pairs.
        ``genes``
            The leading genes of the overlap, with their directions in ``a``, or of a lone programme.
    correlations
        The correlation of each programme of ``a`` (rows) with each of ``b`` (columns).
    n_genes
        How many genes both screens looked at. Only these count.
    """

    matches: pd.DataFrame
    correlations: pd.DataFrame
    n_genes: int


def compare_programmes(
    a: FrameSource, b: FrameSource, *, min_correlation: float = 0.5, max_pvalue: float = 0.05
) -> Comparison:
    """Say which gene programmes two screens share. The screens need no target in common.

    Two programmes can be shared if their genes' weights correlate, in either direction, and their sure genes
    overlap more than by chance. A gene is sure if it moves with the programme with a probability of 0.9 or
    more. Among such pairs, the one-to-one matching with the largest sum of absolute correlations is taken.
    Genes are matched by their ``var_names``, in upper or lower case.

    Parameters
    ----------
    a, b
        A :class:`~scident.model.Frame`, a ``frame.json``, a model, or what :func:`programmes` returned.
    min_correlation
        The least absolute correlation of a shared pair.
    max_pvalue
        The largest p-value that the overlap of a shared pair may have.
    """
    require_rate(min_correlation=min_correlation, max_pvalue=max_pvalue)
    weights_a, sure_a = _tables(a)
    weights_b, sure_b = _tables(b)
    in_a, in_b = shared_genes(weights_a.index, weights_b.index)
    correlations = pd.DataFrame(
        _standardised(weights_a.iloc[in_a]).T @ _standardised(weights_b.iloc[in_b]),
        weights_a.columns.rename("programme_a"),
        weights_b.columns.rename("programme_b"),
    )
    pairs = _pairs(correlations, np.sign(sure_a.to_numpy()[in_a]), np.sign(sure_b.to_numpy()[in_b]))
    eligible = (pairs["correlation"].abs() >= min_correlation) & (pairs["pvalue"] <= max_pvalue)
    gain = correlations.abs().to_numpy() * eligible.to_numpy().reshape(correlations.shape)

    rows = []
    for i, j in zip(*optimize.linear_sum_assignment(gain, maximize=True), strict=True):
        if gain[i, j]:
            pair = pairs.iloc[i * gain.shape[1] + j]
            ours = sure_a.iloc[in_a, i]
            agreeing = ours * sure_b.to_numpy()[in_b, j] * pair["correlation"] > 0
            rows.append({**pair, "status": "shared", "genes": _leading(ours[agreeing])})
    for side, other, sure, common in ("a", "b", sure_a, in_a), ("b", "a", sure_b, in_b):
        key = f"programme_{side}"
        for name in sure.columns.difference([row.get(key) for row in rows], sort=False):
            row = {key: name, "status": f"only in {side}", "genes": _leading(sure[name])}
            if len(candidates := pairs[pairs[key] == name]):
                closest = candidates.loc[candidates["correlation"].abs().idxmax()]
                if sure[name].iloc[common].any():
                    row |= {"closest": closest[f"programme_{other}"], **closest[_STATISTICS]}
                else:
                    row["status"] = "not comparable"
            rows.append(row)
    matches = pd.DataFrame(
        rows, columns=["programme_a", "programme_b", "status", "closest", *_STATISTICS, "genes"]
    )
    return Comparison(matches, correlations, len(in_a))


def read_frame(source: FrameSource) -> Frame:
    """Return a frame that has programmes, or that found none."""
    frame: object = source
    if isinstance(source, str | os.PathLike):
        frame = Frame.load(source)
    elif isinstance(source, Programmes) or is_model(source):
        frame = source.frame
    if not isinstance(frame, Frame | None):
        raise TypeError(f"A {type(source).__name__} cannot be compared. Pass a frame, its file or a model.")
    if frame is None or (frame.n_axes and frame.programmes is None):
        name = source if isinstance(source, str | os.PathLike) else f"This {type(source).__name__}"
        raise ValueError(
            f"{name} has no sparse programmes to compare. They need counts, and a frame that this release "
            "fitted: analyse that screen again with train=False."
        )
    return frame


def shared_genes(a: pd.Index, b: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in each list of the genes that both have, or refuse lists with almost none."""
    folded = [np.array([str(gene).casefold() for gene in genes], str) for genes in (a, b)]
    _, in_a, in_b = np.intersect1d(folded[0], folded[1], return_indices=True)
    if len(in_a) < _MIN_GENES:
        raise ValueError(
            f"The two screens have {len(in_a)} genes in common, and a comparison needs {_MIN_GENES}. One has "
            f"genes such as {listing(a[:3])}, and the other {listing(b[:3])}. Name the genes alike in both."
        )
    return in_a, in_b


def _tables(source: FrameSource) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return genes by programmes: the weights, and those of the sure genes alone, by symbol if known."""
    frame = read_frame(source)
    if frame.programmes is None:
        return frame.weights, frame.weights
    weights = frame.programmes.weights
    sure = weights.where(frame.programmes.probabilities >= SURE, 0.0)
    if isinstance(source, Programmes) and "gene_id" in source.genes:
        sure = sure.rename(dict(zip(source.genes["gene_id"], source.genes["gene"], strict=True)))
    return weights, sure


def _standardised(weights: pd.DataFrame) -> np.ndarray:
    centred = (weights - weights.mean()).to_numpy(float)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-12)


def _pairs(correlations: pd.DataFrame, signs_a: np.ndarray, signs_b: np.ndarray) -> pd.DataFrame:
    """Return the statistics of every pair, row by row. A sign is zero for a gene that is not sure."""
    rows = [
        (correlation, *_overlap(signs_a[:, i], signs_b[:, j] * (-1 if correlation < 0 else 1)))
        for (i, j), correlation in np.ndenumerate(correlations.to_numpy())
    ]
    index = pd.MultiIndex.from_product([correlations.index, correlations.columns])
    return pd.DataFrame(rows, index, _STATISTICS).reset_index()


def _overlap(a: np.ndarray, b: np.ndarray) -> tuple[int, int, int, float]:
    """Return how many sure genes agree, how many each programme has, and the p-value.

    By chance, the number of genes in both is hypergeometric, and the number of those that agree binomial.
    """
    n_a = int(np.count_nonzero(a))
    n_b = int(np.count_nonzero(b))
    n_agreeing = int(np.sum(a * b > 0))
    if not n_agreeing:
        return 0, n_a, n_b, 1.0
    agreement = (1 + a.sum() / n_a * b.sum() / n_b) / 2
    in_both = np.arange(n_agreeing, min(n_a, n_b) + 1)
    chances = np.exp(stats.hypergeom.logpmf(in_both, len(a), n_a, n_b))
    return n_agreeing, n_a, n_b, min(float(chances @ stats.binom.sf(n_agreeing - 1, in_both, agreement)), 1.0)


def _leading(weights: pd.Series) -> str:
    top = weights[weights != 0].sort_values(key=abs, ascending=False, kind="stable").head(_LEADING_GENES)
    return with_arrows(top.index, top > 0)
