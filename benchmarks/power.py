"""Predicted against realised power. A pilot and an experiment are drawn from the same real cells.

The experiment halves 20 genes of its one target, drawn from all genes that 5% of the cells have. Their calls
are compared with the pilot's predictions, in all and by thirds.

Usage: python benchmarks/power.py [N_REPEATS]
"""

import sys
import warnings

import numpy as np
import pandas as pd
import planted
import store
from planted import design

from scident import tl

N_PLANTED = 20


def dealt(source, rng, n_cells, n_controls, n_guides=0, depth=1):
    """Return random cells as one target and its controls. Guides differ by 10% in each gene."""
    adata = source[rng.choice(source.n_obs, n_cells + n_controls, replace=False)].copy()
    code = planted.deal(adata, rng, 1, n_cells)[1]
    unit = np.where(
        code, n_guides + rng.integers(10, size=len(code)), rng.integers(max(n_guides, 1), size=len(code))
    )
    adata.obs["guide"] = unit.astype(str)
    spread = rng.normal(-0.3, 0.15, (unit.max() + 1, adata.n_vars)).clip(None, 0) * bool(n_guides)
    planted.thin(adata, rng, spread + np.log2(depth), unit)
    return adata


def donors(source, rng, n_donors, paired):
    """Return some donors, each with both labels or in two arms. Paired samples differ by 10% in each gene."""
    names = rng.permutation(source.obs["donor"].unique().tolist())[: n_donors * (2 - paired)]
    adata = source[source.obs["donor"].isin(names)]
    adata = adata[
        adata.obs.sample(frac=1, random_state=rng).groupby("donor").head(80 * (1 + paired)).index
    ].copy()
    donor = pd.Index(names).get_indexer(adata.obs["donor"])
    is_treated = rng.random(adata.n_obs) < 0.5 if paired else donor < n_donors
    adata.obs["perturbation"] = np.where(is_treated, "T00", "control")
    spread = rng.normal(-0.3, 0.15, (2 * len(names), adata.n_vars)).clip(None, 0) * paired
    planted.thin(adata, rng, spread, 2 * donor + is_treated)
    return adata


def studies():
    """Yield a name, the design, a maker of the pilot, one of the experiment, and the latter's size."""
    tap = planted.read("schraivogel2020_tapseq")
    tap = tap[tap.obs["perturbation"].isin(["control", "CPQ", "OXR1", "STK3"])]
    monocytes = planted.blood(cell_type="CD14 Mono")
    monocytes = monocytes[:, monocytes.X.getnnz(axis=0) >= 60].copy()
    sources = {
        "Papalexi": planted.inert(),
        "TAP-seq": tap,
        "Gasperini": planted.read("gasperini2019_highmoi"),
    }
    for name, source in (sources | {"Kang's monocytes": monocytes}).items():
        for n_cells, depth in (40, 1), (200, 1), (200, 0.3):
            yield (
                f"{name}: {n_cells} cells" + " at a third of the depth" * (depth < 1),
                design(),
                lambda rng, source=source: dealt(source, rng, 100, 800),
                lambda rng, source=source, n=n_cells, depth=depth: dealt(source, rng, n, 1200, 0, depth),
                {"depth": depth},
            )
    for n_guides in 1, 4:
        yield (
            f"Papalexi: 200 cells of {n_guides} guides",
            design(guide_key="guide"),
            lambda rng: dealt(planted.inert(), rng, 100, 2000, 2),
            lambda rng, n=n_guides: dealt(planted.inert(), rng, 200, 2000, n),
            {"n_guides": n_guides},
        )
    for paired, n_pilot, n_donors in (True, 4, 3), (True, 3, 7), (False, 3, 3), (False, 3, 4):
        yield (
            f"Kang's monocytes: {n_donors} {'paired donors' if paired else 'donors an arm'}, from {n_pilot}",
            design(replicate_key="donor"),
            lambda rng, n=n_pilot, paired=paired: donors(monocytes, rng, n, paired),
            lambda rng, n=n_donors, paired=paired: donors(monocytes, rng, n, paired),
            {"n_replicates": n_donors},
        )


def compared(roles, pilot, experiment, size, rng):
    """Return each planted gene's predicted power, and whether it was called."""
    adata = experiment(rng)
    is_treated = (adata.obs["perturbation"] != "control").to_numpy()
    numbers = {"n_cells": int(is_treated.sum()), "n_controls": int((~is_treated).sum())}
    cells = pilot(rng)
    predicted = tl.power(cells, roles, **numbers, **size).set_index("gene")["power"]
    common = cells.var_names[cells.X.getnnz(axis=0) >= 0.05 * cells.n_obs]
    genes = rng.choice(common, min(N_PLANTED, adata.n_vars // 10), replace=False)
    planted.thin(adata, rng, np.outer([0, -1], adata.var_names.isin(genes)), is_treated.astype(int))
    qvalue = tl.genes(adata, roles, key_added=None).set_index("gene")["qvalue"]
    return pd.DataFrame({"predicted": predicted[genes], "realised": qvalue.reindex(genes).to_numpy() <= 0.05})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    n_repeats = int(sys.argv[1]) if sys.argv[1:] else 20
    rows = {}
    for k, (name, *study) in enumerate(studies()):
        table = pd.concat([compared(*study, np.random.default_rng([k, seed])) for seed in range(n_repeats)])
        thirds = table.groupby(pd.qcut(table["predicted"].rank(method="first"), 3, ["low", "middle", "high"]))
        means = pd.concat([table.mean().to_frame("all").T, thirds.mean()])
        rows[name] = means.apply(lambda x: f"{x['predicted']:.2f}, {x['realised']:.2f}", axis=1)
    store.report("power", pd.DataFrame(rows).T.rename_axis("predicted, realised"))
