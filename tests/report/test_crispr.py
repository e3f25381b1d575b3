"""A CRISPR screen's own questions, from the flags to the page, and the planning of the next screen."""

from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
from browsing import assert_fits, cells, drawings, look_up, table
from support import poisson_screen

pytestmark = pytest.mark.slow


def test_every_answer_reaches_the_files_and_the_page(scident, visit, tmp_path):
    effects = {"gene10": {10: -2, 11: -1, 210: -1}, "gene210": {210: -2}, "<enh>": {105: -0.7}, "control": {}}
    effects["gene150"] = dict.fromkeys(range(150, 200), -0.15)
    guides = pd.DataFrame(
        [
            (x, f"{x}_{k}")
            for x in [*effects, "gene250", "gene260"]
            for k in range(8 if x == "control" else 3)
        ],
        columns=["target", "guide"],
    ).assign(library_reads=1000)
    guides["locus"] = guides["target"].map({"<enh>": "chr2:1,000,000-1,000,020"})
    obs = guides.loc[guides.index.repeat(guides["target"].map({"gene250": 1, "gene260": 0}).fillna(100))]
    change = pd.DataFrame(effects).T.reindex(index=obs["target"], columns=range(300)).fillna(0).to_numpy()
    change = change * (obs["guide"] != "gene10_2").to_numpy()[:, None]
    poisson_screen(obs["target"].to_numpy(), change, 300, guide=obs["guide"].to_numpy()).write_h5ad(
        "cells.h5ad"
    )
    guides.to_csv("guides.csv", index=False)
    line = '{}\tx\tgene\t{}\t99999999\t.\t+\t.\tgene_id "G{j}"; gene_name "gene{j}";\n'
    Path("genes.gtf").write_text(
        "".join(line.format(j // 100 + 1, 200_000 * (j % 100 + 1), j=j) for j in range(300))
    )
    assert not scident(
        "run cells.h5ad --perturbation-key perturbation --guide-key guide --guides guides.csv "
        "--genome genes.gtf --cis-distance 300000 --no-model --out out"
    )
    summary = Path("out/summary.txt").read_text(encoding="utf-8")
    for finding in [
        "few because they were depleted for 1: gene250.",
        "3 pairs of an element and a gene near it, tested for a fall, 1 showed a change: <enh> (gene105↓",
        "1 targeted gene moved a neighbouring gene too: gene10 (gene11↓)",
        "lost part of their chromosome: gene150 (chr2, in about",
        "2 of 6 targets were depleted: gene260 (0 cells, for 300 expected); gene250 (3 cells",
        "1 effect of a target on another target's gene",
        "1 target had a guide with under half the effect of the others: gene10.",
        "genes, and a fall of 1",
    ]:
        assert finding in summary
    assert [*networkx.read_graphml("out/network.graphml").edges] == [("gene10", "gene210")]

    page = visit(tmp_path / "out/report.html", 1000)
    for section in "cis", "losses", "fitness", "network", "working", "power":
        assert page.locator(f"#{section} img").count()
    assert_fits(page)
    look_up(page, "<enh>")
    assert drawings(page)["Genes near <enh>"].count("<circle") == 3
    assert cells(table(page, "cis")).set_index("gene")["result"]["gene105"] == "down"
    assert_fits(page)


def test_a_plan_from_untreated_donors_says_what_helps(scident, capsys):
    donor = np.repeat(np.arange(6), 300)
    levels = np.random.default_rng(0).normal(0, 0.3, (6, 200))
    poisson_screen(["none"] * len(donor), levels[donor], 200, donor=donor).write_h5ad("cells.h5ad")
    assert not scident("plan cells.h5ad --replicate-key donor --pairing unpaired --n-replicates 4 --out plan")
    assert "More replicates help most." in capsys.readouterr().out
    assert len(pd.read_csv("plan/power.csv")) == 200
    assert "Replicates: 4" in Path("plan/plan.txt").read_text(encoding="utf-8")
    assert not scident("plan cells.h5ad --replicate-key donor")
    assert "too hopeful" in capsys.readouterr().out
    assert "--n-guides needs" in scident("plan cells.h5ad --n-guides 3")
