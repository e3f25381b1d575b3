"""Each recipe of the manual runs as printed, writes the files that it names, and finds what was planted."""

import gzip
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import poisson_screen

from scident import cli

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
RECIPES = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
GENES = np.arange(60)


def crossed(n_cells, **levels):
    """Return so many cells of every combination of these levels."""
    rows = pd.MultiIndex.from_product([*map(list, levels.values()), range(n_cells)], names=[*levels, "cell"])
    return rows.to_frame(index=False).drop(columns="cell")


def study(obs, change, moved=GENES < 8):
    """Some genes move by each cell's log fold change."""
    adata = poisson_screen(obs.index, np.outer(change, moved), len(GENES))
    adata.obs = obs.set_axis(adata.obs_names)
    return adata


def with_guides(obs):
    return obs.assign(guide=obs["target"] + "_g" + obs["guide"].astype(str))


def screen():
    obs = with_guides(crossed(40, target=["NT", "gene0", "gene50"], guide=range(4), lane="ab"))
    Path("hallmark.gmt").write_text("moved\tx\t" + "\t".join(f"gene{j}" for j in range(8)))
    return study(obs, -1.0 * (obs["target"] == "gene0"))


def enhancers():
    carried = np.random.default_rng(0).random((1500, 12)) < 0.25
    targets = np.array([*(f"enh{k}" for k in range(8)), *["NT"] * 4])
    guides = np.array([f"g{k}" for k in range(12)])
    obs = pd.DataFrame(
        {
            "target": ["+".join(sorted({*targets[row]} - {"NT"})) or "NT" for row in carried],
            "guide": ["|".join(guides[row]) for row in carried],
        }
    )
    places = [f"chr1:{k * 2_000_000 + 1000}-{k * 2_000_000 + 1020}" for k in range(8)]
    pd.DataFrame({"target": targets[:8], "locus": places}).to_csv("coordinates.csv", index=False)
    lines = [
        f'1\tx\tgene\t{j * 300_000 + 1}\t99999999\t.\t+\t.\tgene_id "G{j}"; gene_name "gene{j}";'
        for j in GENES
    ]
    Path("genes.gtf.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return study(obs, -0.7 * carried[:, 0], GENES == 1)


def pairs():
    obs = crossed(150, target=["NT", "A", "B+NT", "A+B"])
    return study(obs, -0.5 * (obs["target"] != "NT"))


def stimulated():
    obs = with_guides(crossed(40, target=["NT", "A"], guide=range(4), stimulus=["none", "IFNG"]))
    return study(obs, 1.0 * ((obs["stimulus"] == "IFNG") & (obs["target"] == "NT")))


def blood():
    obs = crossed(30, treatment=["untreated", "IFNB"], donor="abcd", cell_type=["T", "monocyte"])
    return study(obs, 1.0 * ((obs["treatment"] == "IFNB") & (obs["cell_type"] == "monocyte")))


def patients():
    obs = crossed(40, treatment=["untreated", "IFNB"], donor="abcdef")
    obs["disease"] = np.where(obs["donor"] < "d", "lupus", "healthy")
    return study(obs, (obs["treatment"] == "IFNB") * np.where(obs["disease"] == "lupus", 1.5, 0.5))


def two_samples():
    obs = crossed(300, treatment=["untreated", "IFNB"])
    return study(
        obs.assign(lane=obs["treatment"]), obs["treatment"] == "IFNB", (GENES < 8) + 0.15 * (GENES > 50)
    )


def mice():
    obs = crossed(60, lane=[f"lane{k}" for k in range(6)])
    sheet = pd.DataFrame(
        {"lane": obs["lane"].unique(), "treatment": ["vehicle", "drug"] * 3, "mouse": [*"uvwxyz"]}
    )
    sheet.to_excel("sheet.xlsx", index=False)
    return study(obs, 1.0 * obs["lane"].isin(sheet["lane"][1::2]))


def drugs():
    obs = crossed(40, plate="PQ", drug=["DMSO", "Dex"], dose=[1, 3, 10, 30, 100, 300, 1000])
    obs["well"] = obs["plate"] + obs["drug"] + obs["dose"].astype(str)
    return study(obs, np.log1p(2 * (obs["drug"] == "Dex") * obs["dose"] / (obs["dose"] + 30)))


def days():
    obs = crossed(80, target=["NT", "A"], day=[1, 2, 3])
    return study(obs, 0.3 * obs["day"] * (obs["target"] == "A"))


def panel():
    obs = crossed(100, target=["NT", "A"]).assign(total_counts=5000)
    return study(obs, -0.7 * (obs["target"] == "A"), GENES < 45)


# For each recipe: its cells, one of its files, a query, and how many rows that should give.
CASES = {
    "A CRISPR screen": (screen, "hits.csv", "status == 'hit' and qvalue_two_guides < 0.05", 1),
    "An enhancer screen": (
        enhancers,
        "cis.csv",
        "kind == 'element' and qvalue < 0.01 and gene == 'gene1'",
        1,
    ),
    "Pairs of targets": (pairs, "interactions.csv", "status == 'interaction' and 0.4 < magnitude < 0.6", 1),
    "Knock-outs with and without a stimulus": (
        stimulated,
        "group_interaction_genes.csv",
        "qvalue < 0.01 and log2_fold_change < -1",
        8,
    ),
    "A treatment, in cells of several donors": (
        blood,
        "genes_by_group.csv",
        "qvalue < 0.01 and group == 'monocyte' and log2_fold_change > 1",
        8,
    ),
    "Patients and healthy donors, with a treatment": (
        patients,
        "group_interaction_genes.csv",
        "qvalue < 0.01 and group == 'lupus' and log2_fold_change > 1",
        8,
    ),
    "One treated and one untreated sample": (two_samples, "genes.csv", "qvalue < 0.05", 8),
    "Treated and untreated animals": (mice, "genes.csv", "qvalue < 0.01 and unit == 'replicate'", 8),
    "Drugs at several doses": (drugs, "dose_drugs.csv", "20 < ec50 < 45", 1),
    "A time course": (days, "time_targets.csv", "status == 'grows'", 1),
    "A small panel of genes": (panel, "genes.csv", "qvalue < 0.01 and log2_fold_change < -0.5", 45),
}


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe(title, tmp_path, monkeypatch):
    make, file, query, n_rows = CASES[title]
    _, command, text = RECIPES[title].split("```")
    words = shlex.split(command.removeprefix("sh").replace("\\\n", ""))
    monkeypatch.chdir(tmp_path)
    make().write_h5ad(words[2])
    monkeypatch.setattr(sys, "argv", words + ["--no-model"] * ("--no-model" not in words))
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert not stop.value.code
    named = re.findall(r"`(\w+\.csv)`", text)
    assert file in named
    assert [name for name in named if not len(pd.read_csv(f"results/{name}"))] == []
    assert len(pd.read_csv(f"results/{file}").query(query)) == n_rows
