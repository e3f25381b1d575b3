"""Finished fits and tables on disk, so that a script resumes where it stopped."""

from pathlib import Path

import numpy as np

RESULTS = Path(__file__).resolve().parent / "results"


def latents(model):
    return {k: model.get_latent_representation(representation_kind=k) for k in ("background", "salient")}


def cached(screen, name, fit):
    """Return the arrays saved under this name, calling ``fit`` for them only if there are none."""
    path = RESULTS / "fits" / screen / f"{name}.npz"
    if not path.exists():
        arrays = fit()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, **arrays)
        partial.replace(path)
    return dict(np.load(path))


def report(name, table):
    """Print a table as Markdown, and keep it."""
    rows = [[table.index.name or "", *table.columns], ["---"] * (table.shape[1] + 1), *table.itertuples()]
    text = "".join("| " + " | ".join(map(str, row)) + " |\n" for row in rows)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")
    print(f"\n{name}\n\n{text}", flush=True)


def mean_and_spread(values, digits=3):
    """Write the mean, and the standard deviation over seeds if there are several."""
    values = np.asarray(values, float)
    if np.isnan(values).all():
        return ""
    return f"{values.mean():.{digits}f}" + (f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else "")
