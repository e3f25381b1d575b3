"""A run that asks every question, from its flags to its page."""

import numpy as np
import pandas as pd
import pytest
from browsing import assert_fits, cells, drawings, look_up, table
from support import poisson_screen

pytestmark = pytest.mark.slow


def test_every_question_reaches_the_files_and_the_page(scident, visit, tmp_path):
    label, stimulus, day, donor = np.repeat(np.indices((3, 2, 3, 4)).reshape(4, -1), 25, axis=1)
    genes = np.arange(60)
    effect = np.outer((label == 1) * (day + 1) / 3, genes // 5 == 1) - np.outer(
        (label == 2) * stimulus, genes // 5 == 2
    )
    adata = poisson_screen(
        np.array(["control", "<A>", "B"])[label],
        effect - 5.5 * (genes == 59),
        60,
        stimulus=np.where(stimulus, "IFN", "none"),
        day=[f"day {x + 1}" for x in day],
        donor=[f"=d{x}" for x in donor],
    )
    adata.write_h5ad("cells.h5ad")
    (tmp_path / "sets.csv").write_text(
        "signature,gene\n" + "".join(f"<i>set,gene{j}\n" for j in range(5, 10))
    )
    assert not scident(
        "run cells.h5ad --perturbation-key perturbation --replicate-key donor --time-key day "
        "--groupby stimulus --reference-group none --contrast pair=<A>-B --gene-sets sets.csv "
        "--min-effect 0.25 --pseudobulk --no-model --out out"
    )
    summary = (tmp_path / "out/summary.txt").read_text(encoding="utf-8")
    for finding in [
        "changed expression by more than 0.25 in log2",
        "1 of 1 tested contrast showed a difference: pair (10 genes",
        "<A> (<i>set↑, of 5 genes)",
        "Every replicate agrees on 2 of 2 hits",
        "<A> (from day 1)",
        "The response grows for 1: <A>",
        "2 of 3 tested responses differed from that in “none”",
        "B in IFN (5 genes",
    ]:
        assert finding in summary
    counts, samples = (
        pd.read_csv(f"out/pseudobulk_{name}.csv", index_col=0) for name in ("counts", "samples")
    )
    assert counts.columns.equals(samples.index)
    assert counts.to_numpy().sum() == adata.X.sum()
    assert samples["donor"].str.startswith("'=").all()

    page = visit(tmp_path / "out/report.html", 1000)
    for section in "contrasts", "signatures", "replicates", "time", "group-interactions", "pseudobulk":
        assert page.locator(f"#{section} img").count()
    assert_fits(page)
    assert "With <A> it is up in 4 of 4 replicates." in look_up(page, "gene5")[0]
    drawn = drawings(page)
    assert drawn["gene5 with <A>, by replicate"].count("<circle") == 4
    assert drawn["gene5 with <A>, over time"].count("<circle") == 3
    assert_fits(page)
    assert "The data rule out a log2 fold change of 0.25." in look_up(page, "gene40")[0]
    assert "cannot rule out" in look_up(page, "gene59")[0]
    assert set(cells(table(page, "genes"))["result"]) == {"cannot tell"}
    assert look_up(page, "pair")[0].startswith("Hit.")
    assert "Genes of pair" in drawings(page)
    look_up(page, "<i>set")
    assert cells(table(page, "signatures")).set_index("target")["result"].to_dict() == {
        "<A>": "up",
        "pair": "up",
        "B": "surely small",
    }
    look_up(page, "B")
    assert {"B over time", "B in each replicate"} <= drawings(page).keys()
    assert_fits(page)
