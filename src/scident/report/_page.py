"""Filling the page, whose templates, style and scripts are in the folder ``page``."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Collection, Mapping
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2
from matplotlib import pyplot as plt

from scident import pl
from scident._files import new_file
from scident.pl._style import BLUE, GREY, RED

from ._figures import STYLE, image
from ._findings import findings
from ._listings import listings
from ._maps import map_data
from ._packing import pack

if TYPE_CHECKING:
    from ._results import Results


def write(
    results: Results,
    path: str | os.PathLike[str],
    *,
    title: str = "a screen",
    settings: Mapping[str, object] | None = None,
    overwrite: bool = False,
) -> None:
    """Write the report as one HTML file that needs no other file and no network.

    Parameters
    ----------
    results
        What to show.
    path, overwrite
        The file, and whether to replace one that exists.
    title
        The screen's name.
    settings
        Anything to record beside the model's settings.
    """
    with new_file(path, overwrite) as file:
        file.write_text(render(results, title, settings), encoding="utf-8")


def render(
    results: Results,
    title: str,
    settings: Mapping[str, object] | None = None,
    beside: Collection[str] = (),
    is_interim: bool = False,
) -> str:
    """Return the page, which names the files that lie ``beside`` it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["image"] = image
    key = tomllib.loads((files(__package__) / "page" / "tables.toml").read_text(encoding="utf-8"))
    found = listings(results)
    layouts = {name: _layout(key, name, beside) for name in found}
    kinds = {name: _kinds(layout) for name, layout in layouts.items()}
    design = results.design
    packed = pack(found, kinds, results.fdr, design and design.doses(results.hits.index))
    tables = {name: layouts[name] | table for name, table in packed.items()}
    cells = map_data(results)
    with plt.style.context(["default", STYLE]), plt.ioff():
        return environment.get_template("page.html").render(
            title=title,
            r=results,
            is_interim=is_interim,
            pl=pl,
            findings=findings(results),
            targets=found["targets"].rows,
            has_maps=cells is not None,
            tables=tables,
            data={
                "tables": tables,
                "map": cells,
                "cautions": {} if results.programmes is None else results.programmes.cautions.to_dict(),
                "terms": key["terms"],
                "colours": {"up": RED, "down": BLUE, "none": GREY},
                "fdr": results.fdr,
                "smallChange": results.hypothesis.small,
                "timeUnit": results.time_course and results.time_course.time_unit,
                "pairSeparator": "+" if design is None else design.pair_separator,
                "controls": [] if design is None else [*map(str, design.control)],
                "excludedGuides": (results.plan and results.plan.excluded_guides) or [],
                "knowsAllGenes": results.adata is not None,
            },
            files={name: text for name, text in key["files"].items() if name in beside},
            settings=_settings(results, settings or {}),
            versions=results.record.versions,
        )


def _layout(key: Mapping[str, Any], name: str, beside: Collection[str]) -> dict[str, Any]:
    """Return a table's title and columns. What it does not say of a column is the same for all tables."""
    table = key["tables"][name]
    table = key["tables"].get(table.get("like"), {}) | table
    if "like" in table and "group" in name:
        table["columns"] = [table["columns"][0], "group", *table["columns"][1:], "qvalue_differs"]
    columns = [
        {"name": column} | key["columns"].get(column, {}) | table.get("own", {}).get(column, {})
        for column in table["columns"]
    ]
    file = table.get("file", f"{name}.csv")
    return {"title": table["title"], "columns": columns, "file": file if file in beside else None}


def _kinds(layout: Mapping[str, Any]) -> dict[str, str]:
    """Return the kind of each column, and of the two ends of its interval."""
    return {
        name: column["kind"]
        for column in layout["columns"]
        for name in (column["name"], *column.get("interval", ()))
    }


def _settings(results: Results, further: Mapping[str, object]) -> dict[str, object]:
    model = results.model
    recorded = {} if model is None else model.design.keywords | model.settings
    if model is not None:
        recorded |= {"salient_prior": model.salient_prior}
    recorded = {**recorded, "fdr": results.fdr, **vars(results.hypothesis), **results.settings, **further}
    if model is not None:
        # The setting is only an upper limit.
        recorded.pop("n_top_genes", None)
        recorded["genes modelled"] = model.summary_stats.n_vars
    return {name: value for name, value in recorded.items() if value is not None and value != []}
