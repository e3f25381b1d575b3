"""Contrasts, interactions, signatures, times, donors and least changes on real cells, beside R's tools.

Usage: python benchmarks/questions.py [PART ...]
"""

import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import planted
import store
from planted import design
from screens import DATA

from scident import io, tl

FDR = 0.05
HALLMARK = DATA / "gene_sets" / "hallmark.v7.5.1.gmt"
FORMULAS = {
    "the usual formula": "~ donor + context * perturbation",
    "a term for each donor's responses": "~ donor * context + donor * perturbation + context:perturbation",
}


def in_r(method, formula, samples, sets=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        samples.to_df().T.to_csv(folder / "counts.csv")
        samples.obs.to_csv(folder / "samples.csv")
        if sets is not None:
            pd.Series(sets, name="gene").explode().to_csv(folder / "sets.csv", index_label="signature")
        subprocess.run(
            ["Rscript", Path(__file__).with_name("question_peers.R"), method, formula, folder], check=True
        )
        return pd.read_csv(folder / "result.csv", index_col="feature")


def kept(name, make):
    """Return a peer's table, which is made only once."""
    path = store.RESULTS / "questions" / f"{name}.csv.gz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make().to_csv(path)
    return pd.read_csv(path, index_col=0)


def called(table):
    return set(table["gene"][table["qvalue"] <= FDR])


def two_labels():
    """STAT1 against IRF1, beside a run on the cells of those two alone."""
    adata = planted.read("papalexi2021_sceptre")
    rows = {}
    for name, keys in {"cells": {}, "guides": {"guide_key": "guide"}}.items():
        roles = design(batch_key="replicate", **keys)
        two = adata[adata.obs["perturbation"].isin(["STAT1", "IRF1"])].copy()
        alone = called(tl.genes(two, replace(roles, control="IRF1")))
        found = {
            "contrasts": called(tl.genes(adata, roles, contrasts="STAT1 vs IRF1")),
            "reference": called(tl.genes(adata, roles, reference="IRF1").query("perturbation == 'STAT1'")),
        }
        rows[name] = {"two labels alone": len(alone)} | {
            k: f"{len(x)}, sharing {len(x & alone)}" for k, x in found.items()
        }
    return pd.DataFrame(rows).T.rename_axis("unit")


def knock_out_and_stimulus(rng, n_donors):
    """Half of the monocytes, with and without interferon, get a mock knock-out.

    It moves 100 genes alike in both, and 100 others by 1 in log2 only under interferon. Both effects vary
    by a quarter between donors, and every sample has noise of 0.1.
    """
    adata = planted.blood(True, "CD14 Mono")
    donors = rng.choice(adata.obs["donor"].unique().tolist(), n_donors, replace=False)
    adata = adata[adata.obs["donor"].isin(donors), adata.X.getnnz(axis=0) >= 10].copy()
    is_stimulated = (adata.obs["perturbation"] != "control").to_numpy()
    adata.obs["context"] = np.where(is_stimulated, "stimulated", "resting")
    code = planted.deal(adata, rng, 1, adata.n_obs // 2)[1]
    genes = planted.pick(adata, rng, 200, 0.2, 20)
    sizes = np.zeros((2, adata.n_vars))
    sizes[0, genes[:100]] = rng.choice([-1, 1], 100)
    sizes[1, genes[100:]] = rng.choice([-1, 1], 100)
    shared, only = sizes[:, None] * rng.normal(1, 0.25, (2, n_donors, adata.n_vars))
    effects = np.vstack([shared, shared + only, 0 * only, 0 * only])
    effects += rng.normal(0, 0.1, effects.shape)
    donor = pd.Index(donors).get_indexer(adata.obs["donor"])
    planted.thin(adata, rng, effects - effects.max(axis=0), (2 * code + is_stimulated) * n_donors + donor)
    return adata, pd.Series(sizes[1], adata.var_names)


def interaction():
    rows = []
    roles = design(replicate_key="donor")
    for n_donors, seed in [(n, seed) for n in (3, 5, 8) for seed in range(5)]:
        adata, truth = knock_out_and_stimulus(np.random.default_rng(seed), n_donors)
        ours = tl.genes(adata, roles, groupby="context", reference_group="resting").set_index("gene")
        samples = tl.pseudobulk(adata, roles, groupby="context")
        tables = {"scident": ours} | {
            f"{method}, {name}": kept(
                f"{n_donors}-{seed}-{method}-{k}", partial(in_r, method, formula, samples)
            )
            for method in ("edgeR", "DESeq2")
            for k, (name, formula) in enumerate(FORMULAS.items())
        }
        for method, table in tables.items():
            is_true = truth[table.index[table["qvalue"] <= FDR]] != 0
            rows.append((method, n_donors, is_true.sum(), (~is_true).sum()))
    means = (
        pd.DataFrame(rows, columns=["method", "donors", "true", "false"])
        .groupby(["method", "donors"], sort=False)
        .mean()
    )
    return (
        (means["true"].map("{:.1f}".format) + means["false"].map(", with {:.1f} false".format))
        .unstack()
        .add_suffix(" donors")
    )


def shallow_screen(rng, n_cells, n_wells):
    """Eight targets and the controls in wells of untreated T cells, on 3,000 genes. Wells differ by 5%."""
    adata = planted.blood()
    adata = adata[
        adata.obs["cell_type"].str.contains(" T"), np.sort(np.argsort(-adata.X.getnnz(axis=0))[:3000])
    ].copy()
    truth, code = planted.deal(adata, rng, 8, n_cells)
    well = code * n_wells + rng.integers(n_wells, size=adata.n_obs)
    adata.obs["well"] = well
    if n_wells > 1:
        planted.thin(adata, rng, np.minimum(rng.normal(-0.2, 0.07, (9 * n_wells, adata.n_vars)), 0), well)
    return adata, truth, code, design(replicate_key="well" if n_wells > 1 else None)


def weak_signatures():
    """Each target moves 30 genes of its own by 10%. The other targets' sets are null for it."""
    rows = []
    for n_wells, seed in [(n, seed) for n in (1, 3) for seed in range(8)]:
        rng = np.random.default_rng(seed)
        adata, truth, code, roles = shallow_screen(rng, 240, n_wells)
        genes = adata.var_names[planted.pick(adata, rng, 240, 0.15, 20)].to_numpy().reshape(8, 30)
        sets = dict(zip(truth.index, genes.tolist(), strict=True))
        for target, own in sets.items():
            truth.loc[target, own] = np.log2(0.9)
        planted.plant(adata, rng, truth, code)
        table = tl.signatures(adata, roles, sets)
        is_own = table["perturbation"].astype(str) == table["signature"].astype(str)
        overlaps = tl.enrichment(tl.genes(adata, roles), sets).query(
            "perturbation == gene_set and qvalue <= @FDR"
        )
        row = {
            "hit test": (tl.hits(adata, roles)["pvalue"] < FDR).mean(),
            "signature": (table["pvalue"][is_own] < FDR).mean(),
            "counting overlaps": len(overlaps) / 8,
            "other signatures": (table["pvalue"][~is_own] < FDR).mean(),
        }
        if n_wells > 1:
            samples = tl.pseudobulk(adata, roles)
            pairs = (samples[samples.obs["perturbation"].isin([name, "control"])] for name in sets)
            found = [
                in_r("fry", "~ perturbation", x, sets)["pvalue"][name]
                for name, x in zip(sets, pairs, strict=True)
            ]
            row["fry"] = np.mean(np.array(found) < FDR)
        rows.append({"unit": "cells" if n_wells == 1 else "three wells", **row})
    return pd.DataFrame(rows).groupby("unit").mean().map("{:.0%}".format, na_action="ignore").fillna("")


def null_signatures():
    """The Hallmark sets, whose genes move together, on labels that mean nothing."""
    sets = io.read_gene_sets(HALLMARK)

    def mock_targets(rng):
        adata = planted.blood()
        planted.deal(adata, rng, 5, rng.choice([20, 100, 500]))
        return adata, design()

    makers = {
        "mock targets": mock_targets,
        "three donors in each arm": lambda rng: planted.donors_in_arms(rng, 3)[:2],
        "two donors in each arm": lambda rng: planted.donors_in_arms(rng, 2)[:2],
        "eight donors, half with their labels swapped": lambda rng: planted.half_swapped(rng)[:2],
    }
    rows = {}
    for name, make in makers.items():
        tables = [tl.signatures(*make(np.random.default_rng(seed)), sets) for seed in range(30)]
        pvalues = pd.concat(tables)["pvalue"]
        rows[name] = {
            "p under 0.05": f"{(pvalues < 0.05).mean():.1%}",
            "p under 0.005": f"{(pvalues < 0.005).mean():.2%}",
            "runs with a call": f"{sum((x['qvalue'] <= FDR).any() for x in tables)} of {len(tables)}",
        }
    return pd.DataFrame(rows).T.rename_axis("labels")


def days():
    adata = planted.read("ishikawa2023_ipsc_timecourse")
    course = tl.time_course(adata, design(time_key="timepoint"))
    responses = course.points.pivot(index="perturbation", columns="time", values="response").round(1)
    table = course.targets.set_index("perturbation")[["first_time", "status"]].join(
        responses.add_prefix("day ")
    )
    return table.head(8)


def donors():
    genes = tl.replicates(planted.blood(True), design(replicate_key="donor")).genes
    columns = ["log2_fold_change", "mean_control", "mean", "n_agree", "n_replicates"]
    return genes[genes["gene"] == "CXCL10"].set_index("replicate")[columns].round(2)


def unequal_donors():
    """Half of each donor's monocytes have some genes moved by 1 in log2, give or take a quarter by donor."""
    source = planted.blood(cell_type="CD14 Mono")
    source = source[:, np.argsort(-source.X.getnnz(axis=0))[:2000]]
    rows = []
    kinds = [(60, "in each gene alone"), (60, "in all genes alike"), (2, "in each gene alone")]
    for n_donors, (n_genes, spread), seed in product([3, 5, 8], kinds, range(40)):
        rng = np.random.default_rng([n_donors, seed])
        names = rng.choice(source.obs["donor"].unique().tolist(), n_donors, replace=False)
        adata = source[source.obs["donor"].isin(names)].copy()
        truth, code = planted.deal(adata, rng, 1, adata.n_obs // 2)
        truth.iloc[0, planted.pick(adata, rng, n_genes, 0.2, 20)] = rng.choice([-1.0, 1.0], n_genes)
        strength = rng.normal(1, 0.25, (n_donors, adata.n_vars if "alone" in spread else 1))
        effects = np.vstack([truth.to_numpy() * strength, np.zeros((n_donors, adata.n_vars))])
        donor = pd.Index(names).get_indexer(adata.obs["donor"])
        planted.thin(adata, rng, effects - effects.max(axis=0), code * n_donors + donor)
        true = truth.iloc[0][truth.iloc[0] != 0]
        table = tl.genes(adata, design(replicate_key="donor"), min_effect=1).set_index("gene").loc[true.index]
        covered = (table["log2_fold_change"] - true).abs() <= 1.96 * table["standard_error"]
        shares = covered.mean(), (table["pvalue"] < 0.05).mean(), table["surely_small"].mean()
        rows.append((f"{n_donors}, that differ {spread} of {n_genes}", *shares))
    columns = [
        "donors",
        "intervals that hold the truth",
        "p under 0.05 at the limit",
        "surely small in error",
    ]
    return pd.DataFrame(rows, columns=columns).groupby("donors").mean().map("{:.1%}".format)


def antibodies():
    """Twelve deeply counted antibodies, of which one changes by 0.03 in log2 and one by 0.5."""
    rng = np.random.default_rng(0)
    adata = planted.inert()
    code = planted.deal(adata, rng, 1, 3000)[1]
    change = np.outer(code == 0, np.r_[0.03, 0.5, np.zeros(10)])
    adata.obsm["protein_counts"] = rng.poisson(rng.gamma(100, 10 * 2**change))
    adata.uns["protein_names"] = ["by 0.03", "by 0.5", *"abcdefghij"]
    found = {
        f"min_effect={x}": tl.proteins(adata, design(), min_effect=x).set_index("protein") for x in (0, 0.25)
    }
    return pd.DataFrame({name: x["qvalue"].map("{:.1g}".format) for name, x in found.items()}).loc[
        ["by 0.03", "by 0.5"]
    ]


PARTS = [two_labels, interaction, weak_signatures, null_signatures, days, donors, unequal_donors, antibodies]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            store.report(f"questions-{part.__name__}", part())
