"""The work of ``scident plan``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from scident import pl
from scident._command_design import Request
from scident._files import write_csv
from scident._keys import NOTES
from scident._stats._hypothesis import Alternative, Hypothesis
from scident.io._screen_files import ScreenFiles
from scident.report._figures import save
from scident.report._folder import Writer, claim
from scident.tl._power import Planner

_OUTPUTS = ("plan.txt", "power.csv", "power_curves.csv", "power.svg", "power_curves.svg")
_SIZES = {
    "n_targets": "Targets",
    "n_cells": "Cells for each target",
    "n_controls": "Control cells",
    "n_guides": "Guides for each target",
    "n_replicates": "Replicates",
    "n_calls": "Changes that it is taken to list",
}


def planned(
    files: ScreenFiles,
    request: Request,
    genes: Sequence[str] | None,
    alternative: Alternative,
    fdr: float,
    change: float,
    depth: float,
    sizes: Mapping[str, int | None],
    out: Path | None,
    overwrite: bool,
    inputs: Sequence[Path],
) -> str:
    """Return the plan in words, and write it with its tables and figures if there is a folder."""
    with nullcontext() if out is None else claim(out, _OUTPUTS, overwrite=overwrite, inputs=inputs) as folder:
        request.check(files)
        adata, design, *_ = request.read(files)
        planner = Planner(adata, design, genes, Hypothesis(0, alternative), fdr)
        found = planner.planned(planner.size(depth, False, **sizes), change)
        size = vars(found.size)
        lines = [
            *adata.uns.get(NOTES, []),
            "The experiment:",
            *(f"  {words}: {size[name]:,.0f}" for name, words in _SIZES.items() if size[name] is not None),
            f"  UMIs in a cell, as a multiple of these cells': {depth:g}",
            *planner.limits(),
            "",
            str(found),
        ]
        text = "\n".join(lines)
        if folder is not None:
            writers: list[Writer] = [
                lambda path: path.write_text(text + "\n", encoding="utf-8"),
                partial(write_csv, found.genes),
                partial(write_csv, found.curves),
                lambda path: save(pl.power(found.genes), path),
                lambda path: save(pl.power_curves(found.curves), path),
            ]
            folder.write(dict(zip(_OUTPUTS, writers, strict=True)))
    return text
