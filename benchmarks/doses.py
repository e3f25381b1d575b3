"""Dose responses with a known EC50, made of Kang's counts; and the wells of sci-Plex.

Usage: python benchmarks/doses.py [SECTION ...]
"""

import sys
import time
from functools import cache

import anndata
import numpy as np
import pandas as pd
import store
from scipy import optimize, sparse, stats
from screens import DATA

from scident import Design, tl

DOSES = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]
N_GENES = 2000
N_CURVES = 20
N_FLAT = 40
# Each layout gives its wells' doses, their donors if they have one each, and its replicate_key.
LAYOUTS = {
    "3 wells a dose": ([0, 0, *DOSES] * 3, None, "well"),
    "1 well a dose, no replicate_key": ([0, *DOSES], None, None),
    "8 donors, each at every dose": (np.repeat([0, *DOSES], 8), np.tile(range(8), 9), "donor"),
    "1 well a dose, each another donor": ([0, *DOSES[:-1]], range(8), "well"),
}
WELL_CELLS = 150


@cache
def kang():
    adata = anndata.read_h5ad(DATA / "kang2018_ifnb.h5ad")
    adata = adata[adata.obs["donor"].notna(), np.sort(np.argsort(-adata.X.getnnz(axis=0))[:N_GENES])].copy()
    adata.obs["donor"] = adata.obs["donor"].astype("category").cat.remove_unused_categories().cat.codes
    return adata


def mixtures(layout, ec50, rng):
    """Mix the counts of a control cell and of a stimulated cell of its donor and type. None is used twice.

    At the dose d the stimulated cell's share is d / (d + ec50), once the two runs are thinned to one depth.
    """
    doses, donors, _ = LAYOUTS[layout]
    source = kang()
    obs = source.obs.assign(row=np.arange(source.n_obs)).sample(frac=1, random_state=rng)
    kind = ["donor", "cell_type_coarse"]
    obs["rank"] = obs.groupby([*kind, "is_control"], observed=True).cumcount()
    pairs = (
        obs[obs["is_control"]]
        .merge(obs[~obs["is_control"]], on=[*kind, "rank"])
        .sample(frac=1, random_state=rng)
    )
    if donors is None:
        pairs["well"] = np.arange(len(pairs)) % len(doses)
    else:
        wells = pd.Series(range(len(doses))).groupby(rng.permutation(8)[donors]).agg(list)
        turn = pairs.groupby("donor").cumcount()
        pairs["well"] = [wells[x][k % len(wells[x])] for x, k in zip(pairs["donor"], turn, strict=True)]
    pairs = pairs.groupby("well").head(WELL_CELLS).reset_index(drop=True)
    pairs["dose"] = np.asarray(doses, float)[pairs["well"]]
    share = (pairs["dose"] / (pairs["dose"] + ec50)).to_numpy()
    control, stimulated = (source.X[pairs[side]] for side in ("row_x", "row_y"))
    depth = np.median(np.ravel(stimulated.sum(axis=0) + 0.5) / np.ravel(control.sum(axis=0) + 0.5))
    counts = thinned(control, (1 - share) * min(depth, 1), rng) + thinned(
        stimulated, share / max(depth, 1), rng
    )
    counts.eliminate_zeros()
    cells = pairs[["donor", "well", "dose"]].assign(drug="IFNB").rename(index=str)
    return anndata.AnnData(counts, cells, source.var[[]])


def thinned(counts, share, rng):
    kept = rng.binomial(counts.data.astype(int), np.repeat(share, np.diff(counts.indptr)))
    return sparse.csr_matrix((kept.astype(np.float32), counts.indices, counts.indptr), counts.shape)


def analysed(adata, layout):
    design = Design(perturbation_key="drug", dose_key="dose", replicate_key=LAYOUTS[layout][2])
    return tl.dose_response(adata, design, programmes=False)


def pseudobulk(adata):
    """Return each well's dose and donor, and its counts after DESeq2's median of ratios."""
    member = pd.get_dummies(adata.obs["well"]).to_numpy(float).T
    sums = member @ adata.X + 0.5
    ratios = np.log(sums) - np.log(sums).mean(axis=0)
    wells = adata.obs.groupby("well")[["dose", "donor"]].first()
    return wells, sums / np.exp(np.median(ratios, axis=1, keepdims=True))


def plain_trend(adata, layout):
    """The p-values of a regression of each well's log expression on the rank of its dose."""
    wells, sums = pseudobulk(adata)
    blocks = pd.get_dummies(wells["donor"] * (LAYOUTS[layout][2] == "donor")).to_numpy(float)
    columns = np.c_[stats.rankdata(wells["dose"], "dense"), blocks]
    slopes, squares = np.linalg.lstsq(columns, np.log(sums), rcond=None)[:2]
    df = len(wells) - columns.shape[1]
    error = np.sqrt(squares / df * np.linalg.inv(columns.T @ columns)[0, 0])
    return 2 * stats.t.sf(np.abs(slopes[0] / error), df)


def plain_curves(adata, genes):
    """The EC50 and Wald interval of scipy's curve_fit on each well's expression, as logs."""
    wells, sums = pseudobulk(adata)

    def curve(dose, bottom, top, log_ec50, slope):
        return bottom + (top - bottom) * dose**slope / (dose**slope + np.exp(log_ec50 * slope))

    found = []
    for values in sums[:, adata.var_names.get_indexer(genes)].T:
        values = values / values.mean()
        start = values[wells["dose"] == 0].mean(), values[wells["dose"] >= 10].mean(), 0, 1
        bounds = [0, 0, -9, 0.5], [np.inf, np.inf, 8, 8]
        fit, covariance = optimize.curve_fit(
            curve, wells["dose"], values, start, bounds=bounds, max_nfev=9999
        )
        found.append((fit[2], stats.t.ppf(0.975, len(wells) - 4) * np.sqrt(covariance[2, 2])))
    return np.transpose(found)


def scores(table, ec50):
    """Say, for each row with a trend, whether its interval covers, and whether a found EC50 is close."""
    table = table.dropna(subset="ec50_low")
    found = table["ec50"].dropna()
    covered = (table["ec50_low"] <= ec50) & (ec50 <= table["ec50_high"])
    return (
        table["ec50"].notna().tolist(),
        (np.abs(np.log(found / ec50)) < np.log(1.5)).tolist(),
        covered.tolist(),
    )


def percent(marks):
    return f"{np.mean(marks):.0%} of {len(marks):,}" if len(marks) else ""


def curves():
    """Recovery of an EC50 that is drawn between 0.1 and 3."""
    rows = {}
    for layout in LAYOUTS:
        marks = {name: ([], [], []) for name in ("drug", "genes", "20 leading genes", "the same, curve_fit")}
        calls = []
        for seed in range(N_CURVES):
            rng = np.random.default_rng(seed)
            ec50 = np.exp(rng.uniform(np.log(0.1), np.log(3)))
            adata = mixtures(layout, ec50, rng)
            result = analysed(adata, layout)
            leading = result.genes.head(20)
            log_ec50, margin = plain_curves(adata, leading["gene"])
            error = np.abs(log_ec50 - np.log(ec50))
            found = [scores(table, ec50) for table in (result.drugs, result.genes, leading)]
            found.append(([], error < np.log(1.5), error <= margin))
            for kept, new in zip(marks.values(), found, strict=True):
                for old, more in zip(kept, new, strict=True):
                    old.extend(more)
            plain = stats.false_discovery_control(plain_trend(adata, layout))
            calls.append([result.drugs["n_genes"][0], (plain <= 0.05).sum()])
        for name, kept in marks.items():
            rows[f"{layout}: {name}"] = [*map(percent, kept)]
        print(
            layout, "- genes with a trend, by scident and by regression:", np.mean(calls, axis=0), flush=True
        )
    columns = ["EC50 found", "within 1.5-fold", "interval covers"]
    store.report("dose curves", pd.DataFrame(rows, columns).T.rename_axis("layout"))


def flat():
    """False trends where every well holds control cells."""
    rows = {}
    for layout in LAYOUTS:
        drugs = []
        genes = []
        plain = []
        for seed in range(N_FLAT):
            adata = mixtures(layout, np.inf, np.random.default_rng(seed))
            result = analysed(adata, layout)
            drugs.append(result.drugs["pvalue"][0] < 0.05)
            genes.extend(result.genes["pvalue"])
            plain.extend(plain_trend(adata, layout))
        rates = [f"{np.mean(np.array(x) < level):.2%}" for x in (genes, plain) for level in (0.05, 0.001)]
        rows[layout] = [f"{sum(drugs)} of {N_FLAT}", *rates]
    columns = ["drugs, p < 0.05", "genes, p < 0.05", "p < 0.001", "regression, p < 0.05", "p < 0.001 "]
    store.report("flat doses", pd.DataFrame(rows, columns).T.rename_axis("layout"))


def unbracketed():
    """What is said if the EC50 is beyond the doses."""
    layout = "3 wells a dose"
    rows = {}
    for ec50 in 0.002, 150:
        results = [
            analysed(mixtures(layout, ec50, np.random.default_rng(seed)), layout) for seed in range(10)
        ]
        tables = [pd.concat([getattr(result, name) for result in results]) for name in ("drugs", "genes")]
        rows[ec50] = [percent(scores(table, ec50)[k]) for table in tables for k in (0, 2)]
    columns = ["drugs: EC50 found", "interval covers", "genes: EC50 found", "interval covers "]
    store.report("unbracketed doses", pd.DataFrame(rows, columns).T.rename_axis("true EC50"))


def sciplex():
    """Dexamethasone in 48 wells of about 10 cells, and the same with the doses shuffled between wells."""
    adata = anndata.read_h5ad(DATA / "sciplex_a549_dex_mini.h5ad")
    design = Design(
        perturbation_key="treatment",
        dose_key="dose",
        replicate_key="well",
        batch_key="culture_plate",
        size_factor_key="total_counts",
    )
    result = tl.dose_response(adata, design)
    print(result.drugs.T, result.genes.head(), f"{len(result.genes)} genes tested", sep="\n")
    doses = adata.obs.groupby("well", observed=True)["dose"].first()
    plates = adata.obs.groupby("well", observed=True)["culture_plate"].first()
    leading = result.genes["gene"][0]
    wells = adata.obs.assign(count=adata.obs_vector(leading)).groupby("well", observed=True)
    rates = wells["count"].sum() / wells["total_counts"].sum()
    print(f"{leading} by Spearman's test of the wells: p = {stats.spearmanr(doses, rates).pvalue:.2g}")
    drugs = []
    genes = []
    for seed in range(100):
        shuffled = doses.groupby(plates, observed=True).transform(np.random.default_rng(seed).permutation)
        adata.obs["dose"] = adata.obs["well"].map(shuffled).astype(float)
        result = tl.dose_response(adata, design, programmes=False)
        drugs.append(result.drugs["pvalue"][0] < 0.05)
        genes.extend(result.genes["pvalue"] < 0.05)
    print(f"Shuffled, p < 0.05 in {percent(drugs)} series and {np.mean(genes):.1%} of genes")


def speed(n_drugs=100, n_genes=3000):
    """CPU time for many drugs, of which a third move a tenth of the genes: 4 doses in 2 wells of 20 cells."""
    rng = np.random.default_rng(0)
    wells = [("DMSO", 0)] * 24 + [(f"D{k}", dose) for k in range(n_drugs) for dose in (1, 10, 100, 1000) * 2]
    base = np.exp(rng.normal(-1.5, 1.5, n_genes))
    fold = np.exp(rng.normal(0, 1.5, n_genes) * (rng.random(n_genes) < 0.1))
    shares = [dose / (dose + 30) * (k // 8 % 3 == 0) for k, (_, dose) in enumerate(wells)]
    means = (base * (1 + (fold - 1) * x) * np.exp(rng.normal(0, 0.1, n_genes)) for x in shares)
    counts = sparse.vstack([sparse.csr_matrix(rng.poisson(x, (20, n_genes)).astype("f4")) for x in means])
    obs = pd.DataFrame(wells, columns=["drug", "dose"]).reset_index(names="well")
    adata = anndata.AnnData(counts, obs.loc[obs.index.repeat(20)].reset_index(drop=True).rename(index=str))
    design = Design(perturbation_key="drug", control="DMSO", dose_key="dose", replicate_key="well")
    start = time.process_time()
    result = tl.dose_response(adata, design, programmes=False)
    seconds = time.process_time() - start
    n_curves = result.genes["ec50_low"].notna().sum()
    print(f"{result}; {len(result.genes):,} tests and {n_curves:,} curves in {seconds:.0f} s")


SECTIONS = {section.__name__: section for section in (curves, flat, unbracketed, sciplex, speed)}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
