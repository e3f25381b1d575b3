"""The command line. Heavy imports wait until a command runs, so that ``--help`` is instant."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from scident import __version__
from scident._keys import OUTPUTS

app = App(
    name="scident",
    help="Separate what a perturbation did from what cells vary in anyway.",
    version=__version__,
    default_parameter=Parameter(negative=()),
)


@app.command
def demo(*, out: Path = Path("scident-demo"), seed: int = 0, overwrite: bool = False) -> None:
    """Train on a simulated screen of four programmes in four cell types, and report on it.

    Parameters
    ----------
    out
        Folder for the results.
    seed
        Seeds the screen and the training.
    overwrite
        Replace earlier results in the folder.
    """
    _require_free(out, overwrite)
    from scident.datasets import demo_screen

    _analyse(
        demo_screen(seed=seed),
        out,
        setup={"perturbation_key": "perturbation", "control": "control"},
        options={"seed": seed},
        scoring={"cluster_key": "programme", "label_keys": ["cell_type"]},
        n_top_genes=2000,
        source="a simulated screen",
    )


@app.command
def run(
    data: Path,
    /,
    *,
    perturbation_key: str,
    control: Annotated[list[str], Parameter(consume_multiple=True)],
    out: Path,
    labels: Path | None = None,
    layer: str | None = None,
    batch_key: str | None = None,
    guide_key: str | None = None,
    replicate_key: str | None = None,
    pair_separator: str = "+",
    fdr: float = 0.05,
    size_factor_key: str | None = None,
    categorical_covariate_keys: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    continuous_covariate_keys: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    allow_fractional_counts: bool = False,
    cluster_key: str | None = None,
    label_keys: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    n_top_genes: int = 2000,
    n_background_latent: int = 10,
    n_salient_latent: int = 10,
    variant: str = "default",
    salient_prior: Literal["fixed", "learned", "standard"] | None = None,
    frame: Path | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Analyse a screen, and write a report, its tables, the annotated cells and the model.

    If the run is killed, the same command goes on from the last checkpoint of its training.

    Parameters
    ----------
    data
        Raw counts: an h5ad file, a zarr store, a 10x h5 file or a 10x mtx folder.
    perturbation_key
        The obs column with each cell's perturbation.
    control
        The label or labels of the control cells.
    out
        Folder for the results.
    labels
        A CSV or TSV table of barcodes and columns to add to obs. 10x counts need one.
    layer
        The layer with raw counts, if they are not in X.
    batch_key
        The obs column with the lane or run.
    guide_key
        The obs column with each cell's guide.
    replicate_key
        The obs column with the donor, animal or experiment, to use as the unit of the gene tests.
    pair_separator
        What joins the targets of a pair, as in A+B.
    fdr
        The false discovery rate for hits, genes and pairs.
    size_factor_key
        An obs column with each cell's depth. By default, its total over the modelled genes.
    categorical_covariate_keys
        Further obs columns of labels to account for.
    continuous_covariate_keys
        Further obs columns of numbers to account for.
    allow_fractional_counts
        Accept corrected counts that are not whole numbers.
    cluster_key
        The obs column that the salient block should cluster by. By default, the perturbation.
    label_keys
        Obs columns to look for in each block, such as cell type.
    n_top_genes
        How many variable genes to model.
    n_background_latent
        Size of the background block.
    n_salient_latent
        Size of the salient block.
    variant
        A published variant, such as MO-CO-cVAE, in place of the default.
    salient_prior
        How the salient axes are set. By default they are fixed by a frame of the training cells.
    frame
        The frame.json of an earlier run, to land on its axes.
    max_steps
        Stop after this many training steps at the latest.
    seed
        Seeds the training.
    overwrite
        Replace earlier results in the folder.
    """
    _require_free(out, overwrite)
    if frame and salient_prior:
        raise ValueError("--frame and --salient-prior both set the prior. Pass one of them.")
    from anndata import AnnData

    from scident._arguments import require_fraction, require_positive
    from scident._labels import as_list, control_labels, obs_column
    from scident._screen import require_within_limits
    from scident.io._formats import ScreenFile

    require_positive(fdr=fdr)
    require_fraction(fdr=fdr)
    numeric = as_list(size_factor_key) + list(continuous_covariate_keys)
    file = ScreenFile(data, labels, perturbation_key, numeric)
    cells = AnnData(obs=file.obs())
    named, controls = control_labels(cells, perturbation_key, control)
    require_within_limits(cells.n_obs, 1, len(named.categories) - len(controls))
    keys = {
        "--batch-key": batch_key,
        "--size-factor-key": size_factor_key,
        "--categorical-covariate-keys": categorical_covariate_keys,
        "--continuous-covariate-keys": continuous_covariate_keys,
        "--guide-key": guide_key,
        "--replicate-key": replicate_key,
        "--cluster-key": cluster_key,
        "--label-keys": label_keys,
    }
    for option, names in keys.items():
        for name in as_list(names):
            obs_column(cells, option, name)
    print(f"Reading {data}", file=sys.stderr)
    adata = file.read([*as_list(batch_key), *categorical_covariate_keys, *numeric])
    from scident.model import Frame

    _analyse(
        adata,
        out,
        setup={
            "perturbation_key": perturbation_key,
            "control": control,
            "layer": layer,
            "batch_key": batch_key,
            "size_factor_key": size_factor_key,
            "categorical_covariate_keys": categorical_covariate_keys,
            "continuous_covariate_keys": continuous_covariate_keys,
            "allow_fractional_counts": allow_fractional_counts,
            "guide_key": guide_key,
            "pair_separator": pair_separator,
        },
        options={
            "n_background_latent": n_background_latent,
            "n_salient_latent": n_salient_latent,
            "variant": variant,
            "salient_prior": Frame.load(frame) if frame else salient_prior,
            "seed": seed,
        },
        scoring={"cluster_key": cluster_key, "label_keys": label_keys},
        n_top_genes=n_top_genes,
        source=data.resolve().name,
        max_steps=max_steps,
        replicate_key=replicate_key,
        fdr=fdr,
    )


def _require_free(out: Path, overwrite: bool) -> None:
    if out.expanduser().is_file():
        raise FileExistsError(f"--out {out} is a file. Name a folder.")
    for name in OUTPUTS:
        if (out.expanduser() / name).exists() and not overwrite:
            raise FileExistsError(f"{out / name} exists. Pass --overwrite, or choose another --out.")


def _analyse(adata: Any, out: Path, **settings: Any) -> None:
    from scident._analysis import analyse

    print(analyse(adata, out.expanduser(), **settings))
    print(f"Open {out / 'report.html'}. The tables and the model are beside it.")


def main() -> None:
    """Run a command. A fault in the input is one line, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be beyond the console's alphabet
    try:
        app()
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"scident: {error}")
