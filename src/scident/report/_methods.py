"""The methods section of a run. Its sentences and references are in the folder ``methods``."""

from __future__ import annotations

import re
import tomllib
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

from scident._keys import CONTROL_GUIDE
from scident._screen import MIN_CONTROL_GUIDES

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

    from ._results import Results


def methods(results: Results) -> str:
    """Return a paragraph for each part of the analysis that was made, and the works that those cite."""
    folder = files(__package__) / "methods"
    works = tomllib.loads((folder / "references.toml").read_text(encoding="utf-8"))
    cited: set[str] = set()

    def cite(*names: str) -> str:
        cited.update(names)
        return f"({'; '.join(names)})"

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    environment.filters["named"] = _named
    n_control_guides = int((results.hits["status"] == CONTROL_GUIDE).sum())
    text = environment.from_string((folder / "methods.md.jinja").read_text(encoding="utf-8")).render(
        r=results,
        plan=results.plan,
        options=results.record.options,
        versions=results.record.versions,
        has_control_guides=n_control_guides >= MIN_CONTROL_GUIDES,
        model=results.record.model or (results.model and described(results.model)),
        design=results.design,
        cite=cite,
    )
    paragraphs = [" ".join(part.split()) for part in text.split("\n¶\n") if part.strip()]
    references = "\n".join(f"- {works[name]}" for name in sorted(cited, key=str.casefold))
    return "\n\n".join([*paragraphs, "## References", references]) + "\n"


def described(model: MOCOcVAE) -> dict[str, Any]:
    """Return what the methods say of a model. The record keeps it, for a folder that has lost the model."""
    fit = model.report()
    return {name: model.settings[name] for name in ("variant", "seed", "n_background_latent")} | {
        "n_salient_latent": fit.n_salient_latent,
        "salient_prior": model.salient_prior,
        "n_genes": model.summary_stats.n_vars,
        "n_steps": fit.n_steps,
    }


def _named(names: object) -> str:
    """Return the user's names as Markdown's code spans, in which nothing is read as markup.

    >>> _named(["lane", "<b>", "a`b"])
    '`lane`, `<b>` and `` a`b ``'
    """
    spans = []
    for name in names if isinstance(names, list) else [names]:
        text = " ".join(str(name).split())
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        padding = " " * (len(fence) > 1)
        spans.append(f"{fence}{padding}{text}{padding}{fence}")
    return " and ".join(filter(None, [", ".join(spans[:-1]), *spans[-1:]]))
