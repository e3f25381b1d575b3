"""False calls and power of every analysis, in experiments that are drawn at random from real cells.

Usage: python benchmarks/any_design.py [FIRST_SEED [N_SEEDS]]
"""

import sys
import warnings

import pandas as pd
import store
from random_experiments import draw, plant

from scident import tl

FDR = 0.05
ANALYSES = ["hits", "genes", "guides", "pairs", "groups", "abundance", "doses", "proteins"]


def qvalues(draft):
    """Yield each analysis that the experiment has, with its q-values."""
    adata = draft.adata()
    screen = tl.prepare(adata, draft.design)
    yield "hits", tl.hits(adata, screen)["qvalue"]
    yield "genes", tl.genes(adata, screen, key_added=None)["qvalue"]
    if "guide_key" in draft.roles:
        yield "guides", tl.guides(adata, screen).guides.query("perturbation != 'control'")["phenotype_qvalue"]
    if "pairs" in draft.tags:
        yield "pairs", tl.interactions(adata, screen)["qvalue"]
    if "groups" in draft.tags:
        yield "groups", tl.hits(adata, screen, groupby="group")["qvalue_differs"]
        yield "abundance", tl.abundance(adata, screen, groupby="group")["qvalue"]
    if "dose_key" in draft.roles:
        yield "doses", tl.dose_response(adata, screen, programmes=False).drugs["qvalue"]
    if "proteins" in draft.tags:
        yield "proteins", tl.proteins(adata, screen)["qvalue"]


def planted_calls(draft, true):
    """Count the listed genes that were planted, and those that were not."""
    table = tl.genes(draft.adata(), draft.design, key_added=None).query("qvalue <= @FDR")
    parts = table["perturbation"].astype(str).str.split("@").str[0].str.split("+")
    pairs = zip(parts, table["gene"], strict=True)
    n_true = sum(any((part, gene) in true for part in names) for names, gene in pairs)
    return {"true genes": n_true, "false genes": len(table) - n_true}


def trial(seed):
    """Return whether each analysis made a call on random labels, and the genes called after planting."""
    draft, rng = draw(seed)
    row = {name: float((q <= FDR).any()) for name, q in qvalues(draft) if q.notna().any()}
    return {"seed": seed, "tags": draft.tags, **row, **planted_calls(draft, plant(rng, draft))}


def survey(seeds):
    rows = []
    for seed in seeds:
        try:
            rows.append(trial(seed))
        except Exception as error:
            rows.append({"seed": seed, "tags": draw(seed)[0].tags, "crashes": 1})
            print(f"seed {seed} crashed: {error!r}", flush=True)
        called = [name for name in ANALYSES if rows[-1].get(name)]
        if (n_false := rows[-1].get("false genes", 0)) > 5:
            called.append(f"{n_false} genes after planting")
        if called:
            print(f"seed {seed}: false {', '.join(called)} ({', '.join(rows[-1]['tags'])})", flush=True)
    return pd.DataFrame(rows).reindex(columns=["tags", *ANALYSES, "crashes", "true genes", "false genes"])


def summary(table):
    """Count, for all experiments and for each kind, those with a false call."""
    kinds = pd.concat([table.assign(tags="all"), table.explode("tags")]).groupby("tags", sort=False)
    calls = kinds[ANALYSES].agg(lambda x: f"{x.sum():.0f} of {x.count()}" if x.count() else "")
    return calls.join(kinds[["crashes", "true genes", "false genes"]].sum().astype(int)).rename_axis("kind")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, n_seeds = (*map(int, sys.argv[1:]), *(0, 300)[len(sys.argv) - 1 :])
    store.report(f"any-design-{first}", summary(survey(range(first, first + n_seeds))))
