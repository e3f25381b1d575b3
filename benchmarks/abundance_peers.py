"""The peers of the abundance test. It runs in their own environment, with pertpy, rpy2 and R's edgeR.

Usage: python benchmarks/abundance_peers.py METHOD CELLS.csv RESULT.csv. The cells have the columns ``case``,
``seed``, ``sample``, ``block``, ``perturbation`` and ``group``. Each seed of a case is an experiment.
"""

import sys
from functools import cache

import anndata
import pandas as pd
import pertpy
from scipy import sparse

FDR = 0.05
# A fifth of the default number of draws, for time.
N_DRAWS = 2000


def formula(cells):
    return "block + perturbation" if cells["block"].nunique() > 1 else "perturbation"


@cache
def milo_tool():
    """Milo loads R's packages again for every test, which takes far longer than the test."""
    tool = pertpy.tl.Milo()
    tool._setup_rpy2 = cache(tool._setup_rpy2)
    return tool


def milo(cells):
    """Milo's test, with the annotated groups as its neighbourhoods, so that it answers the same question."""
    member = pd.get_dummies(cells["group"])
    first = ~cells["group"].duplicated()
    adata = anndata.AnnData(obs=cells.assign(nhood_ixs_refined=first * 1, nhood_kth_distance=1.0))
    adata.obsm["nhoods"] = sparse.csr_matrix(member.to_numpy(float))
    tool = milo_tool()
    data = tool.count_nhoods(tool.load(adata), sample_col="sample")
    tool.da_nhoods(data, design=f"~{formula(cells)}", solver="edger")
    result = data["milo"].var
    columns = {"pvalue": result["PValue"], "called": result["SpatialFDR"] <= FDR}
    return pd.DataFrame(columns).assign(group=member.columns)


def sccoda(cells):
    """scCODA with its automatic reference. It gives calls, and no p-values."""
    tool = pertpy.tl.Sccoda()
    data = tool.load(
        anndata.AnnData(obs=cells),
        type="cell_level",
        cell_type_identifier="group",
        sample_identifier="sample",
        covariate_obs=["block", "perturbation"],
    )
    data = tool.prepare(data, formula=formula(cells))
    tool.run_nuts(data, num_samples=N_DRAWS, num_warmup=500)
    called = tool.credible_effects(data, est_fdr=FDR).loc["perturbation[T.treated]"]
    return pd.DataFrame({"group": called.index, "called": called.to_numpy()})


if __name__ == "__main__":
    method, source, target = sys.argv[1:]
    test = {"Milo": milo, "scCODA": sccoda}[method]
    tables = []
    for (seed, case), cells in pd.read_csv(source, dtype=str).rename(index=str).groupby(["seed", "case"]):
        tables.append(test(cells).assign(case=case, seed=seed))
        pd.concat(tables).to_csv(target, index=False)
