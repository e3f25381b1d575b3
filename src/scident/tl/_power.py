"""What an experiment can find, and what would let it find more."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import special

from scident._arguments import require_at_least, require_positive, require_rate, require_whole
from scident._counts import count_matrix
from scident._effects import Engine, Noise, Size
from scident._gene_names import named_genes
from scident._keys import MIN_TARGET_CELLS
from scident._screen import Design
from scident._stats._fdr import adjustment
from scident._stats._hypothesis import Alternative, Hypothesis

from ._inputs import DesignOrModel, engine_of, given_design

# The chance at which a change counts as one that the experiment can find.
ENOUGH = 0.8
# A screen that lists fewer pairs is taken to have this many to find.
_MIN_CALLS = 10
_CHANGES = np.geomspace(0.02, 8, 25)
_FACTORS = (0.5, 1, 2, 4, 8)
_CURVE_GENES = 1000
_MOCK = "mock"
# A doubling that finds under this share more helps little.
_LITTLE = 0.05
_DOUBLED = {
    "cells": "with twice the cells",
    "reads": "with twice the UMIs in each cell",
    "guides": "with the same cells in twice the guides",
    "replicates": "with the same cells from twice the replicates",
}


def power(
    adata: AnnData,
    model: DesignOrModel,
    *,
    log2_fold_change: float = -1,
    n_cells: int | None = None,
    n_controls: int | None = None,
    n_guides: int | None = None,
    n_replicates: int | None = None,
    n_targets: int | None = None,
    depth: float = 1,
    n_calls: int | None = None,
    alone: bool = False,
    gene_list: str | Iterable[str] | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    fdr: float = 0.05,
) -> pd.DataFrame:
    """Give each gene's chance of being called by :func:`genes`, in this screen or in one of another size.

    The noise is this screen's own: that of counting, and that between its cells, guides and replicates. Each
    size is that of its median target unless you set it. The cells may also be controls alone.

    Parameters
    ----------
    adata, model, gene_list, min_effect, alternative, fdr
        As in :func:`genes` and :func:`hits`. With ``gene_list``, only those genes count as tested.
    log2_fold_change
        The true change, in all of the target's cells together. The default is a halving.
    n_cells, n_controls
        The cells of one target and those of the controls, over all replicates. At high MOI the second is
        the cells that lack the target.
    n_guides, n_replicates
        For one target. They need a screen with three control guides, or with replicates, to show that noise.
    n_targets
        More targets mean more tests, and so a stricter threshold.
    depth
        The UMIs of a cell, as a multiple of this screen's.
    n_calls
        How many pairs of a target and a gene the experiment lists. The more there are, the less strict is
        an FDR. By default, as many for each target as this screen has, and at least 10.
    alone
        Take the gene as its target's only change. It must then make the target a hit, which is harder.

    Returns
    -------
    A row for each ``gene``, the best measured first, with its ``mean_control`` in a cell of median depth,
    and its ``power``. ``detectable_log2_fold_change`` is the smallest change in that direction that has a
    power of 80%, or NaN if none has.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> design = scident.Design(perturbation_key="perturbation", control="control")
    >>> few, many = (power(adata, design, n_cells=n)["power"].sum() for n in (20, 200))
    >>> bool(few < many)
    True
    """
    sizes = {"n_cells": n_cells, "n_controls": n_controls, "n_guides": n_guides, "n_replicates": n_replicates}
    sizes |= {"n_targets": n_targets, "n_calls": n_calls}
    plan = Planner(adata, model, gene_list, Hypothesis(min_effect, alternative), fdr)
    return plan.genes(plan.size(depth, alone, **sizes), log2_fold_change)


def power_curves(adata: AnnData, model: DesignOrModel, **experiment: Any) -> pd.DataFrame:
    """Say whether more cells, more reads, more guides or more replicates would help most.

    It takes the arguments of :func:`power`, and scales that experiment in one way at a time. More cells are
    more controls too. More guides or replicates share the same cells.

    Returns
    -------
    A row for each thing to have ``more`` of, and each ``factor`` from 0.5 to 8. ``n_genes`` is the number of
    genes in which the change is expected to be found, if it occurs: the sum of their powers.
    """
    hypothesis = Hypothesis(experiment.pop("min_effect", 0), experiment.pop("alternative", "two-sided"))
    change = experiment.pop("log2_fold_change", -1)
    plan = Planner(adata, model, experiment.pop("gene_list", None), hypothesis, experiment.pop("fdr", 0.05))
    return plan.curves(plan.size(**experiment), change)


@dataclass(frozen=True, repr=False)
class Power:
    """What an experiment can find, and what would help most. Print it to read that in words.

    Attributes
    ----------
    genes, curves
        The tables of :func:`power` and :func:`power_curves`.
    size, log2_fold_change
        The experiment, with the names of their arguments, and the change that they are for.
    """

    genes: pd.DataFrame
    curves: pd.DataFrame
    size: Size
    log2_fold_change: float

    def reach(self) -> str:
        """Say how small a change can be found, and in how many genes the given one can."""
        least = self.genes["detectable_log2_fold_change"].abs().sort_values().to_numpy()
        sign = np.sign(self.log2_fold_change)
        opening = (
            f"With {self.size.n_cells:,.0f} cells a target"
            + ", and if no other gene changes" * self.size.alone
        )
        if np.isnan(least[0]):
            way = "rise" if sign > 0 else "fall"
            return f"{opening}, no {way} of any size has an {ENOUGH:.0%} chance to be found."
        return (
            f"{opening}, {_in_words(self.log2_fold_change)} has an {ENOUGH:.0%} chance to be found in "
            f"{(self.genes['power'] >= ENOUGH).sum():,} of {len(self.genes):,} genes, and "
            f"{_in_words(sign * least[0])} in the best-measured one."
        )

    def advice(self) -> str:
        """Say which doubling would find the change in the most genes."""
        by_factor = self.curves.set_index(["factor", "more"])["n_genes"]
        now, doubled = by_factor[1].iloc[0], by_factor[2].sort_values(ascending=False, kind="stable")
        gains = "; ".join(f"{_DOUBLED[name]}, in {n:,.0f}" for name, n in doubled.items())
        verdict = f"More {doubled.index[0]} help most."
        if doubled.iloc[0] - now < max(_LITTLE * now, 0.5):
            verdict = "No doubling helps much."
        return (
            f"{verdict} Summing each gene's chance, {_in_words(self.log2_fold_change)} would be found in "
            f"about {now:,.0f} genes; {gains}."
        )

    def __repr__(self) -> str:
        return f"{self.reach()}\n{self.advice()}"


def _in_words(change: float) -> str:
    """Word a log2 fold change.

    >>> _in_words(-1), _in_words(0.5)
    ('a fall of 50%', 'a rise of 41%')
    """
    return f"a {'rise' if change > 0 else 'fall'} of {abs(2**change - 1):.0%}"


class Planner:
    """A screen's noise, with the tests that are planned."""

    def __init__(
        self,
        adata: AnnData,
        model: DesignOrModel,
        gene_list: str | Iterable[str] | None,
        hypothesis: Hypothesis,
        fdr: float,
    ):
        given_design(model).require_counts("tl.power")
        require_rate(fdr=fdr)
        mock = _with_mock_target(adata, given_design(model))
        self._is_mock = mock is not None
        engine = engine_of(*(mock or (adata, model)))
        listed = None if gene_list is None else named_genes(engine.var, gene_list)
        self.engine = engine = engine.with_genes(listed)
        if not engine.tested.any():
            raise ValueError("No target can be tested, so the noise is not known. Pass only the controls.")
        self._genes = (
            np.arange(len(engine.columns)) if listed is None else engine.columns.searchsorted(listed)
        )
        self._hypothesis = hypothesis
        self._fdr = fdr
        self._noise = Noise(engine, self._genes, _n_calls(engine, self._genes, hypothesis, fdr))

    def size(self, depth: float = 1, alone: bool = False, **numbers: int | None) -> Size:
        """Return the screen's own size, with these numbers in place of its own."""
        given = {name: n for name, n in numbers.items() if n is not None}
        require_positive(depth=depth)
        require_whole(1, **given)
        require_at_least(2, n_replicates=given.get("n_replicates", 2))
        own = self._noise.size
        for name, need in (
            ("n_guides", "guide_key, with three control guides"),
            ("n_replicates", "replicate_key"),
        ):
            if name in given and getattr(own, name) is None:
                raise ValueError(f"{name} needs cells that show how much those differ. Name their {need}.")
        size = replace(own, depth=depth, alone=alone, **given)
        if given and size.n_cells < max(size.n_replicates or 1, size.n_guides or 1, MIN_TARGET_CELLS):
            raise ValueError(
                f"n_cells={size.n_cells:g} is too few. A test needs {MIN_TARGET_CELLS}, and some in each "
                "replicate and each guide."
            )
        n_calls = max(own.n_calls * size.n_targets / own.n_targets, _MIN_CALLS)
        return replace(size, n_calls=given.get("n_calls", n_calls))

    def limits(self) -> list[str]:
        """Say which noise these cells cannot show."""
        size = self._noise.size
        if size.n_replicates is None:
            unit = "replicates or control guides" if size.n_guides is None else "replicates"
            return [f"These cells have no {unit}, so the plan leaves out the differences between those."]
        if self._is_mock and self.engine.screen.plan.paired:
            return [
                "Untreated cells do not show how two samples of one replicate differ. So the plan is too "
                "hopeful, and undervalues more replicates. With --pairing unpaired it allows for all that "
                "replicates differ in."
            ]
        return []

    def planned(self, size: Size, change: float) -> Power:
        """Return both tables."""
        return Power(self.genes(size, change), self.curves(size, change), size, change)

    def genes(self, size: Size, change: float) -> pd.DataFrame:
        """Return the table of :func:`power`."""
        require_at_least(0, **{"The size of log2_fold_change": abs(change)})
        test = self._noise.test(size, self._hypothesis, self._fdr)
        changes = np.copysign(_CHANGES + self._hypothesis.min_effect, change)
        powers = np.maximum.accumulate([test.power(x) for x in changes])
        last = np.clip((powers < ENOUGH).sum(axis=0), 1, len(changes) - 1)
        # The power's normal deviate is nearly linear in the change.
        excess = special.ndtri(powers.clip(1e-9, 1 - 1e-9)) - special.ndtri(ENOUGH)
        low, high = (np.take_along_axis(excess, x[None], 0)[0] for x in (last - 1, last))
        share = np.clip(-low / np.maximum(high - low, 1e-9), 0, 1)
        least = np.where(high >= 0, changes[last - 1] + share * np.diff(changes)[last - 1], np.nan)
        columns = {
            "gene": self.engine.names[self.engine.columns[self._genes]],
            "mean_control": size.depth * self.engine.test.cells.model.mean[self._genes],
            "power": test.power(change),
            "detectable_log2_fold_change": least,
        }
        return pd.DataFrame(columns).sort_values(
            ["power", "mean_control"], ascending=False, ignore_index=True
        )

    def curves(self, size: Size, change: float) -> pd.DataFrame:
        """Return the table of :func:`power_curves`, from an even sample of many genes."""
        order = np.argsort(self.engine.test.cells.model.mean[self._genes], kind="stable")
        step = -(-len(order) // _CURVE_GENES)
        some = order[step // 2 :: step]
        fields = {"cells": ["n_cells", "n_controls"], "reads": ["depth"]}
        fields |= {name: [f"n_{name}"] for name in ("guides", "replicates") if getattr(size, f"n_{name}")}
        rows = []
        for more, names in fields.items():
            for factor in _FACTORS:
                scaled = replace(size, **{name: factor * getattr(size, name) for name in names})
                if (scaled.n_guides or 1) >= 1 and (scaled.n_replicates or 2) >= 2:
                    powers = self._noise.test(scaled, self._hypothesis, self._fdr, some).power(change)
                    rows.append((more, factor, powers.mean() * len(order)))
        return pd.DataFrame(rows, columns=["more", "factor", "n_genes"])


def _n_calls(engine: Engine, genes: np.ndarray, hypothesis: Hypothesis, fdr: float) -> int:
    runs = (tests.under(hypothesis, engine.weights).pvalue[:, genes] for _, tests in engine.genes.in_runs())
    small = np.concatenate([pvalues[pvalues <= fdr] for pvalues in runs])
    return int((adjustment(small, engine.tested.sum() * len(genes))(small) <= fdr).sum())


def _with_mock_target(adata: AnnData, design: Design) -> tuple[AnnData, Design] | None:
    """If all cells are controls, call half of them a target, or half of the unpaired replicates."""
    labels = design.read_labels(adata)
    if not labels.categories.isin(design.control).all():
        return None
    is_unpaired = design.paired is False and design.replicate_key is not None
    unit = (
        pd.factorize(adata.obs[design.replicate_key], sort=True)[0] if is_unpaired else np.arange(adata.n_obs)
    )
    is_mock = np.random.default_rng(0).permutation(unit.max() + 1)[unit] % 2 == 1
    cells = AnnData(count_matrix(adata, design.layer), adata.obs.copy(), adata.var)
    cells.obs[design.perturbation_key] = pd.Series(labels, cells.obs_names, object).mask(
        is_mock & labels.notna(), _MOCK
    )
    plain = Design(**design.keywords)
    return cells, replace(plain, layer=None, dose_key=None, moi="low", control=[*labels.categories])
