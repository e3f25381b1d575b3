"""Contrasts, interactions, trends, signatures and least changes, in random experiments of real cells.

Two targets first get the same effect in every group and on every day, so that each call of a difference is
false. Differences are then planted, and the share of the intervals that hold the truth is counted.

Usage: python benchmarks/any_question.py [FIRST_SEED [N_SEEDS]]
"""

import sys
import warnings

import numpy as np
import pandas as pd
import store
from random_experiments import correlated_sets, draw, plant_differences, plant_shared, with_questions

from scident import tl

FDR = 0.05
Z = 1.96
# With these, each paired donor has an effect of its own.
UNEVEN = {"samples that differ", "outlying sample", "contexts that differ"}


def answers(draft, first, second, third):
    """Yield each question that the experiment can ask, with its table of genes."""
    adata = draft.adata()
    screen = tl.prepare(adata, draft.design)
    if second is not None:
        yield "contrast", tl.genes(adata, screen, contrasts={first: f"{first} vs {second}"})
        yield "three labels", tl.genes(adata, screen, contrasts={first: {first: 2, second: -1, third: -1}})
    yield "interaction", tl.genes(adata, screen, groupby="context", reference_group="resting")
    yield "trend", tl.time_course(adata, screen).genes.rename(columns={"slope": "log2_fold_change"})


def covered(table, truth):
    return (table["log2_fold_change"] - truth).abs() <= Z * table["standard_error"]


def trial(seed):
    """Yield a question, a measure and the outcomes of that, for one experiment."""
    draft, rng = draw(seed)
    first, second, third = with_questions(rng, draft)
    adata = draft.adata()
    screen = tl.prepare(adata, draft.design)
    if not (sets := correlated_sets(rng, draft)):  # hardly a gene is expressed
        return
    yield "signatures", "p under 0.05", tl.signatures(adata, screen, sets)["pvalue"].dropna() < FDR
    yield "one-sided", "p under 0.05", tl.genes(adata, screen, alternative="less")["pvalue"].dropna() < FDR

    signs = plant_shared(rng, draft, [first, second, third])
    for name, table in answers(draft, first, second, third):
        if table["qvalue"].count():
            yield name, "any false call", [(table["qvalue"] <= FDR).any()]
    adata = draft.adata()
    screen = tl.prepare(adata, draft.design)
    own = "perturbation == @first and pvalue == pvalue"
    at_limit = tl.genes(adata, screen, min_effect=0.5, gene_list=[*signs]).query(own)
    yield "least change", "p under 0.05", at_limit["pvalue"] < FDR
    yield "least change", "surely small in error", at_limit["surely_small"]
    if (adata[:, [*signs]].X.getnnz(axis=0) >= 10).sum() >= 3:
        yield (
            "signatures",
            "coverage",
            covered(tl.signatures(adata, screen, {"planted": signs}).query(own), 0.5),
        )
    if "unpaired" in draft.tags or ("paired" in draft.tags and not UNEVEN & {*draft.tags}):
        rows = tl.replicates(adata, screen, gene_list=[*signs]).genes.query("perturbation == @first")
        yield "each replicate", "coverage", covered(rows, 0.5 * rows["gene"].map(signs))

    truths = plant_differences(rng, draft, first, without=signs)
    truths["three labels"] = 2 * truths["contrast"]
    for name, table in answers(draft, first, second, third):
        table = table.dropna(subset="pvalue")
        carries = table["perturbation"].astype(str).str.split("+").str[0] == first
        truth = table["gene"].astype(object).map(truths[name]).fillna(0) * carries
        # An effect in one context, or on late days, is a difference from the other target too.
        scored = (truth != 0) | ~table["gene"].isin(truths.index) | (name in ("interaction", "trend"))
        is_called = (table["qvalue"] <= FDR) & scored
        yield name, "false discovery rate", [(truth[is_called] == 0).sum() / max(is_called.sum(), 1)]
        yield name, "power", is_called[truth != 0]
        yield name, "coverage", covered(table, truth)[truth != 0]


def survey(seeds):
    rows = []
    for seed in seeds:
        unit = draw(seed)[0].tags[0]
        try:
            for question, measure, outcomes in trial(seed):
                rows.append((seed, unit, question, measure, np.sum(outcomes), len(outcomes)))
        except Exception as error:
            rows.append((seed, unit, "any", "crashes", 1, 1))
            print(f"seed {seed} crashed: {error!r}", flush=True)
    return pd.DataFrame(rows, columns=["seed", "unit", "question", "measure", "k", "n"])


def summary(table):
    """Give each share over all experiments, and for each unit."""
    sums = (
        pd.concat([table.assign(unit="all"), table])
        .groupby(["question", "measure", "unit"])[["k", "n"]]
        .sum()
    )
    sums = sums[sums["n"] > 0]
    shares = (sums["k"] / sums["n"]).map("{:.1%}".format) + sums["n"].map(" of {:,}".format)
    shares = shares.unstack(fill_value="")
    return shares.set_axis([": ".join(row) for row in shares.index]).rename_axis("question")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, n_seeds = (*map(int, sys.argv[1:]), *(0, 200)[len(sys.argv) - 1 :])
    store.report(f"any-question-{first}", summary(survey(range(first, first + n_seeds))))
