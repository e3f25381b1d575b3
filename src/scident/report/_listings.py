"""The rows behind each table of the page. ``page/tables.toml`` says which columns are shown, and how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from scident._features import gene_identifiers, gene_mask, gene_symbols
from scident._frame import SURE
from scident._keys import MIN_SEPARATION
from scident._stats._fdr import Z

from ._tables import TABLES, flat
from ._targets import changed, cluster_names, summary, tally
from ._wording import arrow, some

if TYPE_CHECKING:
    from ._results import Results

_NAMED_MEMBERS = 12
_AS_WRITTEN = (
    "interactions",
    "comparison",
    "self_check",
    "lanes",
    "left_out",
    "dose_drugs",
    "dose_drugs_by_group",
    "interactions_by_group",
    "guides_by_group",
    "time_targets",
    "time_points",
    "replicate_hits",
    "chromosome_loss",
    "fitness",
    "cis_self_check",
    "heterogeneity",
    "heterogeneity_markers",
)
_TESTS = (
    "contrast_genes",
    "genes_by_group",
    "signatures_by_group",
    "proteins_by_group",
    "group_interaction_genes",
    "group_interaction_signatures",
    "group_interaction_proteins",
)


@dataclass(frozen=True)
class Listing:
    """A table's rows, each target's best first. Those not marked as ``found`` may be left out for room.

    ``n_absent`` more rows, of which none is found, were left out before.
    """

    rows: pd.DataFrame
    found: np.ndarray | None = None
    n_absent: int = 0


def listings(results: Results) -> dict[str, Listing]:
    """Return the tables that have rows."""
    fdr = results.fdr
    programmes = results.programmes
    frames = {
        "targets": _targets(results),
        "measured": _measured(results),
        "guides": _guides(results),
        "clusters": _clusters(results),
        "programmes": TABLES["programmes"](results),
        "programme_genes": _programme_genes(results),
        "programme_pathways": _enriched(results.programme_pathways, fdr),
        "dose_points": _dose_points(results, "drug"),
        "dose_points_by_group": _dose_points_by_group(results),
        "hits_by_group": _hits_by_group(results),
        "working_targets": _working_targets(results),
        "contrasts": summary(results.contrasts, results.contrast_genes, fdr),
        "group_interactions": summary(results.group_interactions, results.group_interaction_genes, fdr),
        **{name: TABLES[name](results) for name in _AS_WRITTEN},
    }
    tests = {
        "genes": _genes(results),
        "proteins": None if results.proteins is None else results.proteins.sort_values("pvalue"),
        "shifts": _shifts(results),
        "heterogeneity_genes": results.heterogeneity and results.heterogeneity.genes,
        "abundance": flat(results.abundance),
        "cis": results.cis and results.cis.pairs,
        "network": results.network,
        "working_genes": _working_genes(results),
        "dose_genes": results.doses and flat(results.doses.genes),
        "dose_programmes": results.doses and flat(results.doses.programmes),
        "dose_gene_points": _dose_points(results, "gene"),
        **{name: getattr(results, name) for name in _TESTS},
        "signatures": None
        if results.signatures is None
        else results.signatures.sort_values("pvalue", kind="stable"),
        "time_genes": results.time_course and results.time_course.genes,
        "time_gene_points": results.time_course and results.time_course.gene_points,
        "replicate_genes": results.replicates and results.replicates.genes,
        "target_pathways": _target_pathways(results),
        "activities": programmes and programmes.activities,
        "activities_by_group": flat(results.activities_by_group),
    }
    whole = {name: Listing(rows) for name, rows in frames.items() if rows is not None and len(rows)}
    long = {"genes": results.all_genes, **(results.all_by_group or {})}
    return whole | {
        name: Listing(rows, _found(rows, fdr), max(len(long.get(name) or ()) - len(rows), 0))
        for name, rows in tests.items()
        if rows is not None and len(rows)
    }


def with_readings(rows: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Add what a reader would otherwise work out: the 95% margin, and the result of a gene's test."""
    if "standard_error" in rows:
        rows = rows.assign(margin=Z * rows["standard_error"])
    if "surely_small" in rows and "log2_fold_change" in rows:
        is_found = rows["qvalue"] <= fdr
        cases = [
            rows["qvalue"].isna(),
            is_found & (rows["log2_fold_change"] > 0),
            is_found,
            rows["surely_small"],
        ]
        words = ["not tested", "up", "down", "surely small", "cannot tell"]
        rows = rows.assign(result=pd.Categorical.from_codes(np.select(cases, range(4), 4), words))
    if "surely_small" in rows:
        rows = rows.assign(
            surely_small=pd.Categorical.from_codes(rows["surely_small"].to_numpy(int) - 1, ["yes"])
        )
    return rows


def _genes(results: Results) -> pd.DataFrame:
    if results.replicates is None:
        return results.genes
    keys = ["perturbation", "gene"]
    agreeing = results.replicates.genes.drop_duplicates(keys)[[*keys, "n_agree", "n_replicates"]]
    return results.genes.merge(agreeing.astype(results.genes[keys].dtypes), "left")


def _shifts(results: Results) -> pd.DataFrame | None:
    return flat(results.shifts) if results.shifts is not None and results.shifts["pvalue"].count() else None


def _working_targets(results: Results) -> pd.DataFrame | None:
    if results.working_guides is None:
        return None
    return flat(
        results.working_guides.targets.dropna(subset="left_out").rename(columns={"effect": "effect_all"})
    )


def _working_genes(results: Results) -> pd.DataFrame | None:
    """Return the rows that say more than the plain test's."""
    if (found := results.working_guides) is None:
        return None
    targets = found.targets.dropna(subset=["left_out", "knock_down"], how="all")
    return found.genes[found.genes["perturbation"].isin(targets.index)]


def _found(rows: pd.DataFrame, fdr: float) -> np.ndarray:
    if "qvalue" in rows:
        return (rows.get("qvalue_working", rows["qvalue"]) <= fdr).to_numpy()
    if "fitted" in rows:
        return rows["fitted"].notna().to_numpy()
    return (rows["activity"].abs() > Z * rows["standard_error"]).to_numpy()


def _dose_points(results: Results, kind: str) -> pd.DataFrame | None:
    if results.doses is None:
        return None
    return results.doses.on_curve_scale(kind).rename(columns={"feature": kind})


def _dose_points_by_group(results: Results) -> pd.DataFrame | None:
    if results.drug_points_by_group is None:
        return None
    groups = results.drug_points_by_group["group"].unique()
    parts = [results.doses_in(group).on_curve_scale("drug").assign(group=group) for group in groups]
    return pd.concat(parts, ignore_index=True) if parts else None


def _enriched(pathways: pd.DataFrame | None, fdr: float) -> pd.DataFrame | None:
    return None if pathways is None else changed(pathways, fdr)


def _target_pathways(results: Results) -> pd.DataFrame | None:
    """Return one row for each target and enriched set, with its genes that rose and those that fell."""
    found = _enriched(results.target_pathways, results.fdr)
    if found is None or not len(found):
        return None
    keys = ["perturbation", "gene_set"]
    signs = np.where(found["list"] == "up", 1, -1)
    genes = [
        some([gene + arrow(sign) for gene in names.split()], _NAMED_MEMBERS)
        for names, sign in zip(found["genes"], signs, strict=True)
    ]
    found = found.assign(genes=genes).sort_values("pvalue", kind="stable")
    is_both = found.duplicated(keys, keep=False)
    found["genes"] = found.groupby(keys, observed=True)["genes"].transform("; ".join)
    return found.assign(list=found["list"].mask(is_both, "up and down")).drop_duplicates(keys)


def _targets(results: Results) -> pd.DataFrame:
    table = results.targets()
    counts = ["n_tested", "n_up", "n_down"]
    table[counts] = table[counts].where(table["n_tested"] > 0)
    if "change" in table and not table["change"].isin(["mix", "both", "cannot tell"]).any():
        table = table.drop(columns=["change", "mix_share"])
    if results.guides is not None:
        own = results.guides.targets[
            ["own_gene", "own_log2_fold_change", "own_low", "own_high", "own_qvalue"]
        ]
        table = table.join(own)
    if results.shifts is not None:
        table["shift_share"] = results.shifts["share"]
    if results.fitness is not None:
        found = changed(results.fitness, results.fdr).drop_duplicates("perturbation")
        table["fitness"] = found.set_index("perturbation")["status"]
    return table.rename_axis("perturbation").reset_index()


def _measured(results: Results) -> pd.DataFrame:
    """Return every gene of the data, tested or not, from the one that most targets change."""
    if results.adata is None:
        genes = results.genes.filter(["gene", "gene_id"]).dropna(subset="gene").drop_duplicates().astype(str)
    else:
        var = results.adata.var
        features = pd.DataFrame({"gene": gene_symbols(var), "gene_id": gene_identifiers(var)})
        genes = features[gene_mask(results.adata)]
    counts = tally(results, "gene", pd.Index(genes["gene"]))
    small = results.genes["gene"][results.genes["surely_small"]]
    if results.all_genes is None:
        counts["n_small"] = small.value_counts().rename(str).reindex(counts.index, fill_value=0)
    if results.doses is not None:
        trends = results.doses.genes
        counts["n_drugs"] = _n_targets(changed(trends, results.fdr), counts.index)
        counts["n_drugs_tested"] = _n_targets(trends.dropna(subset="qvalue"), counts.index)
    if results.genes_by_group is not None:
        counts["n_in_groups"] = _n_targets(changed(results.genes_by_group, results.fdr), counts.index)
    moved = changed(results.genes, results.fdr)
    by_size = moved.iloc[np.argsort(-moved["log2_fold_change_shrunk"].abs().to_numpy())]
    largest = by_size.drop_duplicates("gene").astype({"gene": str}).set_index("gene")
    counts = counts.join(largest[["perturbation", "log2_fold_change"]].add_prefix("largest_"))
    order = [
        counts["n_tested"] == 0,
        -largest["log2_fold_change_shrunk"].abs().reindex(counts.index, fill_value=0),
        -counts.filter(["n_up", "n_down", "n_drugs"]).sum(axis=1),
    ]
    if results.power is not None:
        counts["detectable_log2_fold_change"] = results.power.genes.set_index("gene")[
            "detectable_log2_fold_change"
        ]
    return genes.join(counts, on="gene").iloc[np.lexsort(order)]


def _n_targets(tests: pd.DataFrame, genes: pd.Index) -> pd.Series:
    counts = tests.groupby("gene", observed=True)["perturbation"].nunique()
    return counts.rename(str).reindex(genes, fill_value=0)


def _guides(results: Results) -> pd.DataFrame | None:
    """Return the guides, the flagged first. Without verdicts, only a target's several guides say anything."""
    table = TABLES["guides"](results)
    if table is None or (results.guides is None and not table["perturbation"].duplicated().any()):
        return None
    separation = results.responders.targets["separation"].reindex(table["perturbation"]).to_numpy()
    table = table.assign(efficiency=table["efficiency"].where(separation >= MIN_SEPARATION))
    return table.sort_values("flag", kind="stable") if "flag" in table else table


def _clusters(results: Results) -> pd.DataFrame | None:
    names = cluster_names(results)
    if results.programmes is None or not len(names):
        return None
    members = names.index.to_series().groupby(names, sort=False)
    shifts = results.programmes.targets.loc[names.index].groupby(names, sort=False).mean()
    leading = shifts.abs().dropna(how="all").idxmax(axis=1)
    table = {
        "n_targets": members.size(),
        "members": members.agg(lambda labels: some(labels, _NAMED_MEMBERS)),
        "programme": leading,
        "direction": {
            name: "along it" if shifts.loc[name, axis] > 0 else "reversed" for name, axis in leading.items()
        },
    }
    return pd.DataFrame(table).rename_axis("cluster_name").reset_index()


def _programme_genes(results: Results) -> pd.DataFrame | None:
    """Return every gene that a programme's count includes, and not only the leading ones."""
    if results.programmes is None:
        return None
    genes = results.programmes.genes
    members = genes[genes["list"].notna() | (genes.get("probability", 0) >= SURE)]
    return members.assign(list=np.where(members["score"] > 0, "up", "down"))


def _hits_by_group(results: Results) -> pd.DataFrame | None:
    table = results.hits_by_group
    if table is not None and (response := results.responders_by_group) is not None:
        table = table.assign(
            efficiency=response["efficiency"].where(response["separation"] >= MIN_SEPARATION)
        )
    return flat(table)
