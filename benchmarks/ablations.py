"""What each refinement of the tests is worth: a design of real cells that needs it, with it and without.

Usage: python benchmarks/ablations.py
"""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import planted
import random_experiments
import store
from planted import Experiment, design

from scident import tl
from scident._stats import _moderation, _normalisation

FDR = 0.05


def calls(experiment, column="qvalue"):
    """Return the listed genes, with whether each ``is_true``."""
    adata, layout, truth = experiment
    table = tl.genes(adata, layout, key_added=None).query(f"{column} <= @FDR")
    rows = truth.index.get_indexer(table["perturbation"]), truth.columns.get_indexer(table["gene"])
    return table.assign(is_true=truth.to_numpy()[rows] != 0)


def false_genes(experiment):
    return (~calls(experiment)["is_true"]).sum()


def false_genes_within(experiment):
    return (~calls(experiment, "qvalue_within")["is_true"]).sum()


def true_genes(experiment):
    return calls(experiment)["is_true"].sum()


def hits(experiment):
    return (tl.hits(*experiment[:2])["status"] == "hit").sum()


def false_hits(experiment):
    return hits(experiment)


def common(adata, n_genes):
    return adata[:, np.sort(np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:n_genes])].copy()


def unchanged(adata, **roles):
    labels = adata.obs["perturbation"].str.get_dummies("+").columns.drop("control", errors="ignore")
    return Experiment(adata, design(**roles), pd.DataFrame(0.0, labels, adata.var_names))


def lopsided_lanes(rng):
    """Lanes that hold 20 and 300, or 300 and 20, of the target and the controls."""
    adata = planted.blood(cell_type="CD4 Naive T")
    adata = adata[rng.permutation(adata.n_obs)[:640], adata.X.getnnz(axis=0) >= 10].copy()
    adata.obs["perturbation"] = np.repeat(["T", "control"] * 2, [20, 300, 300, 20])
    adata.obs["lane"] = np.repeat(["a", "b"], 320)
    return unchanged(adata, batch_key="lane")


def many_genes_halve(rng):
    """45% of the genes halve in each of five targets."""
    adata = planted.inert()
    truth, code = planted.deal(adata, rng, 5, 1000)
    for row in truth.to_numpy():
        row[rng.permutation(adata.n_vars)[: int(0.45 * adata.n_vars)]] = -1
    planted.plant(adata, rng, truth, code)
    return Experiment(adata, design(batch_key="replicate"), truth)


def few_unchanged_genes(rng):
    """Each of 20 targets halves three genes of twelve."""
    adata = common(planted.inert(), 12)
    truth, code = planted.deal(adata, rng, 20, 200)
    for row in truth.to_numpy():
        row[rng.choice(12, 3, replace=False)] = -1
    planted.plant(adata, rng, truth, code)
    return Experiment(adata, design(batch_key="replicate"), truth)


def uneven_uptake(rng):
    """Gasperini's unperturbed cells get 40 null targets, in step with their real numbers of guides."""
    adata = planted.read("gasperini2019_highmoi")
    adata = common(adata[adata.obs["perturbation"].isin(["unassigned", "control"])][:10_000], 200)
    uptake = adata.obs["n_guides_all"].to_numpy(float)
    carried = rng.random((adata.n_obs, 40)) < 0.1 * uptake[:, None] / uptake.mean()
    names = np.array([f"T{k:02}" for k in range(40)])
    adata.obs["perturbation"] = ["+".join(names[row]) or "control" for row in carried]
    return unchanged(adata, batch_key="batch", moi="high")


def one_strong_target(rng):
    """At high MOI, one of twelve targets cuts 30% of the genes to an eighth, and so its cells' totals."""
    adata = common(planted.blood(), 500)
    carried = rng.random((adata.n_obs, 12)) < 0.25
    names = np.array([f"T{k:02}" for k in range(12)])
    adata.obs["perturbation"] = ["+".join(names[row]) or "control" for row in carried]
    experiment = unchanged(adata, moi="high")
    experiment.truth.iloc[0, rng.choice(500, 150, replace=False)] = -3
    planted.plant(adata, rng, experiment.truth[:1], ~carried[:, 0] * 1)
    return experiment


def uneven_uptake_with_effects(rng):
    """Cells of one state take up more guides, and each of 30 targets halves five of 40 genes."""
    draft = random_experiments.high_moi(rng, planted.read("papalexi2021_sceptre"), tie=0.3)
    experiment = unchanged(draft.adata(), **draft.roles)
    for pair in random_experiments.plant(rng, draft, every=1):
        experiment.truth.loc[pair] = -1
    return experiment._replace(adata=draft.adata())


def with_guides(rng, adata, code, n_targets, n_control_guides):
    guide = np.where(code < n_targets, code, n_targets + rng.integers(n_control_guides, size=adata.n_obs))
    adata.obs["guide"] = np.char.add("g", guide.astype(str))
    return guide


def guides_that_differ(rng):
    """Each guide, of 20 null targets or of 12 controls, moves every gene by about 10%."""
    adata = planted.inert()
    truth, code = planted.deal(adata, rng, 20, 250)
    guide = with_guides(rng, adata, code, 20, 12)
    planted.thin(adata, rng, np.minimum(rng.normal(-0.5, 0.15, (32, adata.n_vars)), 0), guide)
    return Experiment(adata, design(batch_key="replicate", guide_key="guide"), truth)


def a_bad_control_guide(rng):
    """Ten targets halve 20 genes, which one of eight control guides cuts to a quarter."""
    adata = planted.inert()
    truth, code = planted.deal(adata, rng, 10, 300)
    truth.iloc[:, planted.pick(adata, rng, 20)] = -1.0
    guide = with_guides(rng, adata, code, 10, 8)
    planted.thin(adata, rng, np.vstack([truth, 2 * truth[:1], np.zeros((7, adata.n_vars))]), guide)
    return Experiment(adata, design(batch_key="replicate", guide_key="guide"), truth)


def unpaired_donors(rng):
    """Untreated donors in two arms of three."""
    adata, layout, _ = planted.donors_in_arms(rng, 3)
    return unchanged(common(adata, 2000), replicate_key=layout.replicate_key)


def small_panel(rng):
    """Twelve abundant genes, with one guide a target and three control guides, all of which differ."""
    adata = common(planted.inert(), 12)
    truth, code = planted.deal(adata, rng, 20, 300)
    guide = with_guides(rng, adata, code, 20, 3)
    planted.thin(adata, rng, np.minimum(rng.normal(-0.4, 0.1, (23, 12)), 0), guide)
    return Experiment(adata, design(batch_key="replicate", guide_key="guide"), truth)


def one_weak_programme(rng):
    """Forty targets move the same 200 genes: ten strongly, and the others a quarter as far."""
    adata = common(planted.blood(), 1000)
    truth, code = planted.deal(adata, rng, 40, 100)
    programme = rng.choice([-0.6, 0, 0.6], adata.n_vars, p=[0.1, 0.8, 0.1])
    truth[:] = np.outer(np.where(np.arange(40) < 10, 1, 0.25), programme)
    planted.plant(adata, rng, truth, code)
    return Experiment(adata, design(), truth)


def broad_and_weak(rng):
    """In eight paired donors, a target moves each of 1,000 genes by about 3%."""
    adata = common(planted.blood(), 1000)
    truth, code = planted.deal(adata, rng, 1, 1000)
    truth[:] = rng.normal(0, 0.04, truth.shape)
    planted.plant(adata, rng, truth, code)
    return Experiment(adata, design(replicate_key="donor"), truth)


def one_target_of_many(rng):
    """Kang's interferon beside 20 null targets, whose genes are counted."""
    adata = common(planted.blood(True, "CD14 Mono"), 1000)
    treated = (adata.obs["perturbation"] != "control").to_numpy()
    planted.deal(adata, rng, 20, 100)
    adata.obs["perturbation"] = adata.obs["perturbation"].mask(treated, "IFNB")
    experiment = unchanged(adata)
    experiment.truth.loc["IFNB"] = 1
    return experiment


def three_paired_donors(rng):
    """A target changes 100 genes in three donors, and most of the other genes have few counts."""
    return planted.paired_donors(rng, 3)


def more_monocytes(rng):
    """A target has half as many monocytes again, and cuts 15 of their genes. The types are not named."""
    adata = common(planted.blood(), 1000)
    is_monocyte = (adata.obs["cell_type"] == "CD14 Mono").to_numpy()
    treated = rng.random(adata.n_obs) < np.where(is_monocyte, 0.3, 0.2)
    adata.obs["perturbation"] = np.where(treated, "T", "control")
    experiment = unchanged(adata)
    lead = np.ravel(adata.X[is_monocyte].mean(axis=0) - adata.X[~is_monocyte].mean(axis=0))
    experiment.truth.iloc[0, rng.choice(np.argsort(-lead)[:40], 15, replace=False)] = -2
    planted.plant(adata, rng, experiment.truth, ~treated * 1)
    return experiment


def replaced(name, value):
    """Return what runs an experiment with one private name of scident replaced."""

    @contextmanager
    def without(experiment):
        with mock.patch(f"scident.{name}", value):
            yield experiment

    return without


def chosen(**choices):
    """Return what runs an experiment with other choices in its design."""

    @contextmanager
    def without(experiment):
        yield experiment._replace(design=replace(experiment.design, **choices))

    return without


def exact_shift(*arguments):
    return _normalisation.size_shift(*arguments)[0], 0.0


def unhedged_priors(likelihood, abundance):
    return _moderation.fit_priors(likelihood, abundance, -1 / (len(abundance) + 1))


class Ablation(NamedTuple):
    """A refinement's design, what is counted there over so many seeds, and how it is taken out.

    The tests ask that it changes the count by the factor ``gain``.
    """

    make: Callable
    count: Callable
    n_seeds: int
    without: Callable
    gain: float = 2

    @property
    def is_null(self):
        """Whether what is counted is false."""
        return self.count in (false_genes, false_genes_within, false_hits)


ABLATIONS = {
    "exact tails": Ablation(lopsided_lanes, false_genes, 3, replaced("_effects._cells.NORMAL_LIMIT", np.inf)),
    "the correction of sizes": Ablation(
        many_genes_halve, false_genes, 1, replaced("_effects._procedure.size_shift", lambda *_: (0, 0))
    ),
    "that correction's error": Ablation(
        few_unchanged_genes, false_genes, 10, replaced("_effects._procedure.size_shift", exact_shift)
    ),
    "the number of guides": Ablation(uneven_uptake, false_hits, 1, chosen(adjust_for_guides=False)),
    "active targets": Ablation(
        one_strong_target, false_genes, 2, replaced("_effects._engine.Engine._active", lambda *_: {})
    ),
    "crowding": Ablation(
        uneven_uptake_with_effects,
        false_genes,
        2,
        replaced("_effects._procedure.Procedure.with_crowding", lambda self: self),
    ),
    "guides as the unit": Ablation(guides_that_differ, false_hits, 2, chosen(unit="cell")),
    "excluding a control guide": Ablation(a_bad_control_guide, true_genes, 1, chosen(excluded_guides=[])),
    "erratic genes": Ablation(
        unpaired_donors, false_genes, 30, replaced("_effects._procedure.ERRATIC_SHARE", 0)
    ),
    "Laplace's rule": Ablation(
        small_panel, false_genes, 30, replaced("_effects._control_guides.fit_priors", unhedged_priors)
    ),
    "shared axes": Ablation(
        one_weak_programme, hits, 2, replaced("_effects._shifts.shared_axes", lambda sums, _: sums[:0])
    ),
    "all genes together": Ablation(
        broad_and_weak, hits, 8, replaced("_effects._procedure._joined", lambda any_gene, _: any_gene), 1.5
    ),
    "a gene's target must show": Ablation(
        one_target_of_many,
        false_genes,
        2,
        replaced("_effects._listing.listed", lambda qvalue, *_: qvalue),
    ),
    "weights by counts": Ablation(
        three_paired_donors, true_genes, 2, replaced("_effects._cells.power_weights", np.ones_like), 1.05
    ),
    "finer types": Ablation(
        more_monocytes, false_genes_within, 3, replaced("_effects._engine.FinerTypes", lambda *_: None)
    ),
}


def measured(name):
    """Return the count with a refinement, and without it."""
    make, count, n_seeds, without, _ = ABLATIONS[name]
    counts = np.zeros(2, int)
    for seed in range(n_seeds):
        experiment = make(np.random.default_rng(seed))
        counts[0] += count(experiment)
        with without(experiment) as ablated:
            counts[1] += count(ablated)
    return counts


if __name__ == "__main__":
    rows = {
        name: [x.make.__doc__, x.n_seeds, x.count.__name__.replace("_", " "), *measured(name)]
        for name, x in ABLATIONS.items()
    }
    columns = ["design", "seeds", "counted", "with", "without"]
    store.report("ablations", pd.DataFrame(rows, columns).T.rename_axis("refinement"))
