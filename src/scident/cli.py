"""The command line. Heavy imports wait until a command runs, so that ``--help`` is instant."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter

from scident import __version__

if TYPE_CHECKING:
    from anndata import AnnData

    from scident import Design
    from scident.report._folder import ResultsFolder

_Accelerator = Literal["auto", "cpu", "gpu", "cuda"]
_CHECKPOINT = "checkpoint.pt"

app = App(
    name="scident",
    help="Separate what a perturbation did from what cells vary in anyway.",
    version=__version__,
    default_parameter=Parameter(negative=()),
)


@app.command
def demo(
    *,
    out: Path = Path("scident-demo"),
    seed: int = 0,
    accelerator: _Accelerator = "auto",
    overwrite: bool = False,
    traceback: bool = False,
) -> None:
    """Train on a simulated screen of four programmes in four cell types, and report on it.

    Parameters
    ----------
    out
        Folder for the results.
    seed
        Seeds the screen and the training.
    accelerator
        Where to train. With auto, a CUDA GPU is used if there is one.
    overwrite
        Replace earlier results in the folder. Inputs, your own files and edited results are never replaced.
    traceback
        Show where in the code a failure arose, for a bug report.
    """
    with _failures_in_one_line(traceback):
        from scident import Design
        from scident.datasets import demo_screen
        from scident.report._folder import claim
        from scident.report._outputs import OUTPUTS

        with claim(out, OUTPUTS, overwrite=overwrite) as folder:
            _analyse(
                demo_screen(seed=seed),
                Design(perturbation_key="perturbation", control="control"),
                folder,
                title="a simulated screen",
                cluster_key="programme",
                label_keys=["cell_type"],
                seed=seed,
                accelerator=accelerator,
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
    moi: Literal["low", "high"] | None = None,
    pairs: Path | None = None,
    fdr: float = 0.05,
    size_factor_key: str | None = None,
    categorical_covariate_keys: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    continuous_covariate_keys: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    allow_fractional_counts: bool = False,
    cluster_key: str | None = None,
    label_keys: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    n_top_genes: int = 2000,
    no_model: bool = False,
    n_background_latent: int = 10,
    n_salient_latent: int = 10,
    variant: str = "default",
    salient_prior: Literal["fixed", "learned", "standard"] | None = None,
    frame: Path | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    accelerator: _Accelerator = "auto",
    overwrite: bool = False,
    traceback: bool = False,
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
        The obs column with the donor, animal, well or experiment, to use as the unit of every test.
    pair_separator
        What joins the targets of a pair, as in A+B.
    moi
        Low compares each label with the controls. High splits labels such as A+B+C, and compares each target
        with the cells that lack it. By default it is chosen from the labels.
    pairs
        A CSV or TSV table with the columns perturbation and gene. Only these pairs get a gene test.
    fdr
        The false discovery rate for hits, genes and pairs.
    size_factor_key
        An obs column with each cell's depth. By default, depth is measured on all genes.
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
        How many variable genes to model. The tests take every expressed gene.
    no_model
        Give only what needs no training: hits, genes, responders and pairs. The model's options are not used.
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
    accelerator
        Where to train. With auto, a CUDA GPU is used if there is one.
    overwrite
        Replace earlier results in the folder. Inputs, your own files and edited results are never replaced.
    traceback
        Show where in the code a failure arose, for a bug report.
    """
    with _failures_in_one_line(traceback):
        from scident import Design
        from scident._arguments import require_rate
        from scident._frame import Frame
        from scident.io._label_table import read_pairs
        from scident.report._folder import claim
        from scident.report._outputs import FRAME, OUTPUTS

        if frame and salient_prior:
            raise ValueError("--frame and --salient-prior both set the prior. Pass one of them.")
        require_rate(fdr=fdr)
        design = Design(
            perturbation_key=perturbation_key,
            control=control,
            layer=layer,
            batch_key=batch_key,
            size_factor_key=size_factor_key,
            categorical_covariate_keys=categorical_covariate_keys,
            continuous_covariate_keys=continuous_covariate_keys,
            allow_fractional_counts=allow_fractional_counts,
            guide_key=guide_key,
            pair_separator=pair_separator,
            replicate_key=replicate_key,
            moi=moi,
        )
        keys = {"cluster_key": cluster_key, "label_keys": label_keys}
        model_options = {
            "n_background_latent": n_background_latent,
            "n_salient_latent": n_salient_latent,
            "variant": variant,
            "salient_prior": Frame.load(frame) if frame else salient_prior,
        }
        listed = None if pairs is None else read_pairs(pairs)
        inputs = [path for path in (data, labels, frame, pairs) if path]
        supplied = {FRAME: frame} if frame else {}
        with claim(out, OUTPUTS, overwrite=overwrite, inputs=inputs, supplied=supplied) as folder:
            _analyse(
                _read(data, labels, design, keys),
                design,
                folder,
                title=data.resolve().name,
                train=not no_model,
                n_top_genes=n_top_genes,
                fdr=fdr,
                pairs=listed,
                max_steps=max_steps,
                seed=seed,
                accelerator=accelerator,
                **keys,
                **({} if no_model else model_options),
            )


def _read(data: Path, labels: Path | None, design: Design, other_keys: Mapping[str, Any]) -> AnnData:
    """Return the cells. The labels and the keys are checked first, since the counts can take minutes."""
    from anndata import AnnData

    from scident._labels import as_list, obs_column
    from scident._screen import require_within_limits
    from scident.io._formats import ScreenFile

    numeric = [*as_list(design.size_factor_key), *design.continuous_covariate_keys]
    file = ScreenFile(data, labels, design.perturbation_key, numeric)
    cells = AnnData(obs=file.obs())
    targets = {part for label in design.read_labels(cells).categories for part in design.parts(label)}
    require_within_limits(cells.n_obs, 1, len(targets))
    for argument, value in {**design.keywords, **other_keys}.items():
        if argument.endswith(("_key", "_keys")):
            for key in as_list(value):
                obs_column(cells, f"--{argument.replace('_', '-')}", key)
    print(f"Reading {data}", file=sys.stderr)
    return file.read([*design.factor_keys, *numeric])


def _analyse(adata: AnnData, design: Design, folder: ResultsFolder, *, title: str, **settings: Any) -> None:
    from scident import analyse
    from scident.report._outputs import PAGE, writers

    checkpoint = folder.path / _CHECKPOINT
    results = analyse(adata, design, checkpoint=checkpoint, **settings)
    print(results.summary())
    print("Writing the results", file=sys.stderr)
    folder.write(writers(results, title))
    if results.model is not None:
        checkpoint.unlink(missing_ok=True)
    print(f"Open {folder.path / PAGE}. The other results are beside it.")


@contextmanager
def _failures_in_one_line(traceback: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if traceback:
            raise
        sys.exit(f"scident: {' '.join(_describe(error).splitlines())}")


def _describe(error: Exception) -> str:
    if isinstance(error, ValueError | OSError | FloatingPointError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"The run ran out of memory. Give it more, or lower --n-top-genes. {error}".strip()
    return f"{type(error).__name__}: {str(error).rstrip('.')}. Add --traceback to see where this arose."


def main() -> None:
    """Run a command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be beyond the console's alphabet
    app(sys.argv[1:])
