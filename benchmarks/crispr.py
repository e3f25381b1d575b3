"""A CRISPR screen's own questions: cis tests, neighbours, lost arms, fitness and working guides.

Usage: python benchmarks/crispr.py [PART ...]. The cis tests need pysceptre, as gene_tests.py says.
"""

import sys
import warnings
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import planted
import store
from gene_tests import KEYS, peer
from planted import design
from scipy import stats
from screens import DATA

from scident import io, tl
from scident.io._genome import read_genome

FDR = 0.05
GENOME = DATA / "genome" / "tss_grch37.csv.gz"
# The middle of each centromere in GRCh37, in millions of bases.
CENTROMERES = [123, 94, 92, 51, 48, 60, 60, 45, 49, 41, 53, 36, 17, 17, 18, 37, 24, 17, 26, 28, 13, 14]


@cache
def placed_blood():
    """Kang's untreated cells, and the place of each of their genes that has one."""
    adata = planted.blood()
    io.add_genome(adata, GENOME)
    genome = read_genome(GENOME)
    return adata, genome[~genome.index.duplicated(keep=False)].reindex(adata.var_names).dropna(subset="tss")


def share(values):
    return f"{np.sum(values)} of {len(values)}"


def listed_pairs():
    """Gasperini's pairs, tested for a fall. pysceptre's p-values are halved where the gene fell."""
    experiment, listed = planted.gasperini()
    experiment = experiment._replace(design=replace(experiment.design, size_factor_key="total_counts"))
    screen = tl.prepare(experiment.adata, experiment.design)
    ours = tl.genes(experiment.adata, screen, pairs=listed, alternative="less", key_added=None)
    theirs = peer("pysceptre", "gasperini", experiment)
    half = theirs["pvalue"] / 2
    theirs["pvalue"] = half.where(theirs["log2_fold_change"] < 0, 1 - half)
    rows = {}
    for name, table in {"scident": ours.astype(dict.fromkeys(KEYS, str)), "pysceptre": theirs}.items():
        pvalues = listed.merge(table, "left", KEYS)["pvalue"].fillna(1).groupby(listed["kind"])
        rows[name] = pvalues.agg(lambda p: share(stats.false_discovery_control(p) <= FDR)).to_dict()
    check = tl.self_check(experiment.adata, screen, gene_list=listed["gene"].unique(), alternative="less")
    guides = check[check["kind"] == "control guide"]
    rows["scident"]["control guides: p under 0.05"] = f"{guides['share_under_0.05'].mean():.1%}"
    rows["scident"]["control guides with a call"] = share(guides["n_genes_called"] > 0)
    return pd.DataFrame(rows).T.fillna("").rename_axis("method")


def tap_seq():
    adata = planted.read("schraivogel2020_tapseq")
    adata = adata[~adata.obs["perturbation"].isin(["multiple", "unassigned"])].copy()
    io.add_genome(adata, GENOME)
    found = tl.guides(adata, design(batch_key="lane", guide_key="guide"))
    n_flagged = found.guides.groupby("perturbation")["neighbour"].count().rename("guides flagged")
    columns = ["neighbour", "neighbour_log2_fold_change", "verdict"]
    return found.targets[columns].join(n_flagged).query("neighbour.notna() or `guides flagged` > 0").round(2)


def neighbours():
    """Twelve targets lower their own gene to a quarter. Four halve a neighbour, and four move a tenth of all
    genes, as a strong regulator does."""
    source, places = placed_blood()
    mean = pd.Series(np.ravel(source.X.mean(axis=0)), source.var_names)
    measured = places[mean[places.index].between(0.3, 5)]
    near = measured.reset_index(names="gene").merge(measured.reset_index(names="other"), on="chromosome")
    near = near[(near["gene"] != near["other"]) & ((near["tss_x"] - near["tss_y"]).abs() < 300_000)]
    rows = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        adata = source.copy()
        pairs = near.sample(frac=1, random_state=seed).drop_duplicates("chromosome").head(12)
        truth, code = planted.deal(adata, rng, 12, 300, [*pairs["gene"]])
        truth.iloc[8:] = -np.abs(rng.normal(0, 0.7, truth[8:].shape)) * (rng.random(truth[8:].shape) < 0.1)
        for k, pair in enumerate(pairs.itertuples()):
            truth.loc[pair.gene, pair.gene] = -2.0
            truth.loc[pair.gene, pair.other] -= k < 4
        planted.plant(adata, rng, truth, code)
        adata.obs["guide"] = adata.obs["perturbation"] + "_" + rng.integers(3, size=adata.n_obs).astype(str)
        found = tl.guides(adata, design(guide_key="guide"), modality="interference")
        kind = pd.Series(np.repeat(["halve a neighbour", "nothing else", "a broad response"], 4), truth.index)
        for level, table in {"guides": found.guides, "targets": found.targets.reset_index()}.items():
            rows.append(table.assign(kind=table["perturbation"].map(kind), level=level))
    table = pd.concat(rows).assign(
        flagged=lambda x: x["neighbour"].notna(), phenotype=lambda x: x["verdict"] == "has a phenotype"
    )
    table = table.groupby(["kind", "level"])[["flagged", "phenotype"]].agg(share)
    return table.set_axis([f"{level}: {kind}" for kind, level in table.index]).rename_axis("planted")


def lost_arms():
    """Of ten targets, three lose a copy of their arm in 15% of their cells. Two may have a response."""
    source, places = placed_blood()
    number = pd.to_numeric(places["chromosome"].str[3:], errors="coerce").dropna().astype(int)
    is_long = places["tss"][number.index] > 1e6 * np.array(CENTROMERES)[number - 1]
    arm = (2 * number + is_long).reindex(source.var_names)
    rows = []
    for n_cells, seed in [(n, seed) for n in (200, 400) for seed in range(10)]:
        rng = np.random.default_rng([n_cells, seed])
        adata = source.copy()
        names = [*number.sample(frac=1, random_state=seed).drop_duplicates().index[:10]]
        truth, code = planted.deal(adata, rng, 10, n_cells, names)
        truth.iloc[3:5] = rng.normal(0, 0.7, truth[3:5].shape) * (rng.random(truth[3:5].shape) < 0.1)
        planted.plant(adata, rng, truth * (seed % 2), code)
        losses = [-1.0 * (arm == arm[name]) for name in names[:3]]
        loses = (code < 3) & (rng.random(adata.n_obs) < 0.15)
        planted.thin(adata, rng, np.array([*losses, 0 * losses[0]]), np.where(loses, code, 3))
        screen = tl.prepare(adata, design())
        table = tl.chromosome_loss(adata, screen).set_index("perturbation").loc[names]
        activities = tl.programmes(adata, screen, key_added=None).activities
        active = (
            []
            if activities is None
            else activities.query("abs(activity) > 3 * standard_error")["perturbation"]
        )
        kinds = ["an arm lost"] * 3 + ["a broad response" if seed % 2 else "nothing"] * 2 + ["nothing"] * 5
        rows.append(
            table.assign(kind=[f"{n_cells} cells: {x}" for x in kinds], programme=table.index.isin(active))
        )
    table = pd.concat(rows).assign(flagged=lambda x: x["qvalue"] <= FDR, low=lambda x: x["pvalue"] < 0.05)
    summary = table.groupby("kind")[["flagged", "low", "programme"]].agg(share)
    lost = table[table["flagged"]].groupby("kind")["share_lost"].median().round(2)
    return summary.rename(columns={"low": "p under 0.05"}).join(lost).fillna("")


def real_responses():
    """Interferon's real response, with five targets at random places. No cell has lost anything."""
    source = planted.blood(treated=True)
    places = placed_blood()[1]
    rows = {}
    for cell_type, reference in product(["CD14 Mono", "CD4 Naive T"], ["control", "IFNB"]):
        adata = source[source.obs["cell_type"] == cell_type].copy()
        is_reference = adata.obs["perturbation"] == reference
        adata.uns = placed_blood()[0].uns
        pvalues = []
        for seed in range(10):
            names = np.random.default_rng(seed).choice(places.index, 5, replace=False)
            adata.obs["perturbation"] = np.where(is_reference, "control", np.resize(names, adata.n_obs))
            pvalues += [*tl.chromosome_loss(adata, design())["pvalue"].dropna()]
        rows[f"{cell_type}, against {reference}"] = {
            f"p under {x}": share(np.less(pvalues, x)) for x in (0.05, 0.005)
        }
    return pd.DataFrame(rows).T.rename_axis("cells")


def days():
    adata = planted.read("ishikawa2023_ipsc_timecourse").copy()
    roles = design(time_key="timepoint")
    table = tl.fitness(adata, roles).set_index("perturbation")
    table = table.filter(["n_cells", "n_expected", "log2_fold_change", "qvalue", "status"]).head(4).round(4)
    shuffled = []
    for seed in range(200):
        adata.obs["timepoint"] = np.random.default_rng(seed).permutation(adata.obs["timepoint"])
        shuffled.append((tl.fitness(adata, roles)["qvalue"] <= FDR).any())
    table.loc["shuffled days", "status"] = f"a call in {share(shuffled)}"
    return table.fillna("")


def dropouts():
    """Simulated libraries of 100 targets, of which ten keep a quarter of their cells. Guides drift 30%."""
    rows = {}
    for n_controls, n_cells in [(n, cells) for n in (2, 5, 30) for cells in (5, 50)]:
        found = []
        for seed in range(100):
            rng = np.random.default_rng([n_controls, n_cells, seed])
            targets = np.r_[np.repeat([f"T{k:02}" for k in range(100)], 3), ["control"] * n_controls]
            amount = rng.lognormal(0, 0.5, len(targets))
            rate = n_cells * amount * rng.lognormal(0, 0.3, len(targets)) * np.where(targets < "T10", 0.25, 1)
            library = pd.DataFrame({"target": targets, "library_reads": rng.poisson(500 * amount)})
            library["guide"] = [f"g{k}" for k in library.index]
            obs = library.loc[library.index.repeat(np.maximum(rng.poisson(rate), targets == "control"))]
            adata = planted.anndata.AnnData(obs=obs.set_axis(map(str, range(len(obs)))))
            io.add_library(adata, library)
            table = tl.fitness(adata, replace(design(guide_key="guide"), perturbation_key="target"))
            called, true = table["qvalue"] <= FDR, table["perturbation"] < "T10"
            covered = (table["log2_fold_change"] + 2 * true).abs() < 1.96 * table["standard_error"]
            false = (called & ~true).sum() / max(called.sum(), 1)
            found.append([called[true].mean(), false, (table["pvalue"][~true] < 0.05).mean(), covered.mean()])
        rows[f"{n_controls} control guides, {n_cells} cells a guide"] = np.mean(found, axis=0)
    columns = ["found", "false discovery rate", "neutral with p under 0.05", "coverage"]
    return pd.DataFrame(rows, columns).T.map("{:.1%}".format).rename_axis("library")


def uneven_guides():
    """Ten targets each lower 20 genes by 30%, through three guides of 100 cells. The own gene is a real one,
    which varies with others. Where it is planted too, a full guide lowers it to a fifth."""
    rows = {}
    for name, efficacies, own_change in [
        ("1, 0.7 and 0; own gene lowered", [1, 0.7, 0], np.log2(0.2)),
        ("1, 0.7 and 0; own gene unchanged", [1, 0.7, 0], 0),
        ("1, 1 and 1; own gene lowered", [1, 1, 1], np.log2(0.2)),
        ("1, 0.5 and 0.3; own gene lowered by a third", [1, 0.5, 0.3], np.log2(2 / 3)),
    ]:
        found = []
        for seed in range(20):
            rng = np.random.default_rng(seed)
            adata = planted.inert()
            own = planted.pick(adata, rng, 10, 1, 30)
            truth, code = planted.deal(adata, rng, 10, 300, [*adata.var_names[own]])
            for row, gene in enumerate(own):
                truth.iloc[row, planted.pick(adata, rng, 20)] = np.log2(0.7)
                truth.iloc[row, gene] = own_change
            guide = np.where(code < 10, rng.integers(3, size=adata.n_obs), rng.integers(8, size=adata.n_obs))
            effects = np.vstack([truth, np.zeros(adata.n_vars)])
            by_guide = np.log2(1 + np.multiply.outer([*efficacies, *[0] * 5], 2**effects - 1))
            planted.thin(adata, rng, np.vstack(by_guide), 11 * guide + code)
            adata.obs["guide"] = adata.obs["perturbation"] + "_" + guide.astype(str)
            roles = design(batch_key="replicate", guide_key="guide")
            genes = tl.working_guides(
                adata, roles, modality="interference" if own_change else "knockout"
            ).genes
            genes = genes[genes["gene"].astype(str) != genes["perturbation"].astype(str)]
            true = truth.stack()[pd.MultiIndex.from_frame(genes[KEYS].astype(str))].to_numpy() != 0
            called = (genes[["qvalue", "qvalue_working"]] <= FDR).to_numpy()
            null = genes["pvalue_working"][~true]
            found.append([*called[true].sum(axis=0), *called[~true].sum(axis=0), (null < 0.01).mean()])
        plain, working, false, false_working, low = np.mean(found, axis=0)
        rows[name] = {
            "all guides": f"{plain:.1f}, with {false:.1f} false",
            "working guides": f"{working:.1f}, with {false_working:.1f} false",
            "ratio": f"{working / plain:.2f}",
            "unchanged genes with p under 0.01": f"{low:.2%}",
        }
    return pd.DataFrame(rows).T.rename_axis("efficacies")


PARTS = [listed_pairs, tap_seq, neighbours, lost_arms, real_responses, days, dropouts, uneven_guides]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            store.report(f"crispr-{part.__name__}", part())
