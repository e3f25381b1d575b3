"""The command line. Heavy imports wait until a command runs, so that ``--help`` is instant."""

from __future__ import annotations

import inspect
import io
import re
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter

from scident import __version__
from scident._advice import as_flags, console_in_flags

if TYPE_CHECKING:
    from scident._command_design import Request
    from scident.io._screen_files import ScreenFiles
    from scident.report import Results
    from scident.report._folder import ResultsFolder, Writer
    from scident.report._reopening import SavedRun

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
    """Simulate two lanes of a CRISPRi screen as Cell Ranger's folders, and run on them.

    Parameters
    ----------
    out
        Folder for the results and the simulated lanes.
    seed
        Seeds the screen and the training.
    accelerator
        Where to train. With auto, a CUDA GPU is used if there is one.
    overwrite
        Replace earlier results in the folder. Inputs, your own files and edited results are never replaced.
    traceback
        Show where in the code a failure arose, for a bug report.
    """
    flags = dict(locals())
    with _failures_in_one_line(traceback):
        from scident import Design
        from scident._command_design import Request
        from scident.datasets._demo_lanes import LANE_FILES, LANES, write_demo_lanes
        from scident.io._screen_files import ScreenFiles
        from scident.report._folder import claim
        from scident.report._outputs import OUTPUTS

        # The lanes reach the folder together with the results, so that a failure leaves nothing in the way.
        with (
            claim(out, [*OUTPUTS, *LANE_FILES], overwrite=overwrite) as folder,
            TemporaryDirectory() as scratch,
        ):
            write_demo_lanes(Path(scratch), seed=seed)
            no_flags = Design(perturbation_key="", control=None).keywords | {"perturbation_key": None}
            _analyse(
                ScreenFiles([Path(scratch, lane) for lane in LANES]),
                Request(no_flags, {}),
                folder,
                title="a simulated screen",
                flags=flags,
                model_options={},
                further_files={name: partial(shutil.copyfile, Path(scratch, name)) for name in LANE_FILES},
                seed=seed,
                accelerator=accelerator,
            )
        lanes = " ".join(str(out / lane) for lane in LANES)
        print(f"This was the same as: scident run {lanes} --out results")


@app.command
def run(
    data: list[Path],
    /,
    *,
    out: Path,
    guides: Path | None = None,
    genome: Path | None = None,
    calls: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    no_qc: bool = False,
    modality: Literal["interference", "activation", "knockout"] | None = None,
    perturbation_key: str | None = None,
    control: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    labels: tuple[Path, ...] = (),
    samples: Path | None = None,
    layer: str | None = None,
    batch_key: str | None = None,
    pool_lanes: bool = False,
    guide_key: str | None = None,
    replicate_key: str | None = None,
    cell_type_key: str | None = None,
    unit: Literal["cell", "guide", "replicate"] | None = None,
    pairing: Literal["paired", "unpaired"] | None = None,
    dose_key: str | None = None,
    time_key: str | None = None,
    reference: str | None = None,
    contrast: tuple[str, ...] = (),
    groupby: str | None = None,
    reference_group: str | None = None,
    min_effect: float = 0,
    alternative: Literal["two-sided", "greater", "less"] = "two-sided",
    pseudobulk: bool = False,
    pair_separator: str = "+",
    moi: Literal["low", "high"] | None = None,
    pairs: Path | None = None,
    cis_distance: int = 500_000,
    gene_sets: Annotated[tuple[Path, ...], Parameter(consume_multiple=True)] = (),
    compare: Path | None = None,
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
    n_salient_latent: int | None = None,
    variant: str = "default",
    salient_prior: Literal["fixed", "learned", "standard", "mixture"] | None = None,
    frame: Path | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    accelerator: _Accelerator = "auto",
    scheduler: str | None = None,
    reuse: Path | None = None,
    overwrite: bool = False,
    traceback: bool = False,
) -> None:
    """Analyse a screen, and write a report, its tables, the annotated cells and the model.

    Without --perturbation-key, each cell's guides are called from their counts.

    If the run is killed, the same command goes on from the last checkpoint of its training.

    Parameters
    ----------
    data
        Raw counts, one input for each lane: Cell Ranger's outs folders, 10x h5 files, folders from GEO,
        Parse, STARsolo, kallisto or alevin-fry, h5ad or h5mu files, or zarr stores.
    out
        Folder for the results.
    guides
        A CSV, TSV or xlsx table of guides and their targets. By default, Cell Ranger's feature reference.
        It may also give their coordinates, and their library_reads for the test of fitness.
    genome
        A GTF file, or a table of the genes' positions. Each target is then also tested on the genes near it,
        and on whether its cells lost part of its chromosome.
    calls
        Take the guide calls of another program: tables such as Cell Ranger's or crispat's, or the name of a
        column such as pertpy's.
    no_qc
        When guides are called, keep cells with low depth, few genes or a high mitochondrial share.
    modality
        What the guides should do to their target's own RNA, for the verdict on each. By default it is read
        from the targets' own genes.
    perturbation_key
        The obs column with each cell's perturbation, if the cells have labels already.
    control
        The label or labels of the control cells. By default, the usual names, such as NT or Non-Targeting.
        Write a label that starts with a dash as --control=-Dox.
    labels
        A CSV, TSV or xlsx table of barcodes and columns to add to obs. Repeat the flag for each lane's table.
    samples
        A sample sheet, as CSV or xlsx, with a row for each lane, sample, well or hashtag. Its columns, such
        as the donor, the treatment or the dose, are added to that row's cells.
    layer
        The layer with raw counts. By default they are looked for in X, the layers and raw.
    batch_key
        The obs column with the run or the plate. Cells are compared within it, and within their lane.
    pool_lanes
        Compare cells across the inputs, as when each input is one treatment.
    guide_key
        The obs column with each cell's guide.
    replicate_key
        The obs column with the donor, animal, well or experiment, to use as the unit of every test.
    cell_type_key
        The obs column with each cell's type. The change within types is then given beside the total change.
        By default, types are sought among the controls.
    unit
        What the tests take to vary independently. By default the replicate, else the guide, else the cell.
    pairing
        Whether to compare within each replicate. By default, that is done where replicates hold both sides.
    groupby
        An obs column such as the cell type or the day. Effects are then also given for each of its groups,
        with tests of whether they differ, and of whether a perturbation changed the groups' shares.
    reference_group
        One of those groups, such as the unstimulated cells. How each response differs from its response there
        is then tested too, gene by gene.
    reference
        Also compare every other target with this one.
    contrast
        Also make this comparison, as in "A+B vs A", or "pathway = A, B vs C" for a named mean of several
        labels. Repeat the flag for each.
    min_effect
        The least log2 fold change that counts as a finding.
    alternative
        Test only for a rise (greater) or only for a fall (less).
    pseudobulk
        Also write each sample's summed counts, for DESeq2 or edgeR.
    time_key
        The obs column with each cell's time point, as numbers or as text such as day 3 or 24 h.
    dose_key
        The obs column with each cell's dose, as numbers or as text such as 10 uM. A drug at dose 0 is a
        control.
    pair_separator
        What joins the targets of a pair, as in A+B.
    moi
        Low compares each label with the controls. High splits labels such as A+B+C, and compares each target
        with the cells that lack it. By default it is chosen from the labels.
    pairs
        A CSV, TSV or xlsx table with the columns perturbation and gene. Only these pairs get a gene test.
    cis_distance
        With --genome, a target is tested on the genes that start within so many bases of it.
    gene_sets
        Gene sets to test each target on, and to name programmes by: GMT files such as MSigDB's, or tables
        with the columns signature, gene and perhaps weight.
    compare
        The frame.json of another screen's run, to say which programmes the two screens share.
    fdr
        The false discovery rate for hits, genes, pairs and gene sets.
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
        Train no model. There are then no maps, and no test of where on them a target acts. The model's
        options are not used.
    n_background_latent
        Size of the background block.
    n_salient_latent
        Size of the salient block. By default, the number of programmes sets it.
    variant
        A published variant, such as MO-CO-cVAE, in place of the default.
    salient_prior
        How the salient axes are set. By default they are fixed by a frame of the training cells. With
        mixture, they are found without the targets' labels.
    frame
        The frame.json of an earlier run, to land on its axes.
    max_steps
        Stop after this many training steps at the latest.
    seed
        Seeds the training.
    accelerator
        Where to train. With auto, a CUDA GPU is used if there is one.
    reuse
        The folder of an earlier run. Its guide calls, tests and model are used again, as far as the inputs
        and flags that they depend on are unchanged. By default it is the folder of --out.
    scheduler
        The address of a Dask scheduler, such as tcp://node1:8786, whose workers then make the tests. They
        must see the folder that the environment variable TMPDIR names.
    overwrite
        Replace earlier results in the folder. Inputs, your own files and edited results are never replaced.
    traceback
        Show where in the code a failure arose, for a bug report.
    """
    flags = dict(locals())
    with _failures_in_one_line(traceback):
        from scident._arguments import require_rate
        from scident._command_design import Request
        from scident._frame import Frame
        from scident._stats._hypothesis import Hypothesis
        from scident._workers import connected
        from scident.io._gene_sets import read_signatures
        from scident.io._label_table import read_pairs
        from scident.io._screen_files import ScreenFiles
        from scident.report._folder import claim
        from scident.report._outputs import FRAME, OUTPUTS
        from scident.report._reopening import SavedRun
        from scident.tl._comparison import read_frame

        if frame and salient_prior:
            raise ValueError("--frame and --salient-prior both set the prior. Pass one of them.")
        require_rate(fdr=fdr)
        hypothesis = Hypothesis(min_effect, alternative)
        keywords = {
            "perturbation_key": perturbation_key,
            "control": list(control),
            "layer": layer,
            "batch_key": batch_key,
            "size_factor_key": size_factor_key,
            "categorical_covariate_keys": categorical_covariate_keys,
            "continuous_covariate_keys": continuous_covariate_keys,
            "allow_fractional_counts": allow_fractional_counts,
            "guide_key": guide_key,
            "pair_separator": pair_separator,
            "replicate_key": replicate_key,
            "moi": moi,
            "dose_key": dose_key,
            "cell_type_key": cell_type_key,
            "time_key": time_key,
            "unit": unit,
            "paired": None if pairing is None else pairing == "paired",
        }
        keys: dict[str, Any] = {"cluster_key": cluster_key, "label_keys": label_keys, "groupby": groupby}
        request = Request(keywords, keys, has_calls=bool(calls), pool_lanes=pool_lanes, qc=not no_qc)
        model_options = {
            "n_background_latent": n_background_latent,
            "n_salient_latent": n_salient_latent,
            "variant": variant,
            "salient_prior": Frame.load(frame) if frame else salient_prior,
        }
        listed = None if pairs is None else read_pairs(pairs)
        sets = read_signatures(gene_sets) if gene_sets else None
        other = read_frame(compare) if compare else None
        named = (
            *data,
            *labels,
            *map(Path, calls),
            *gene_sets,
            guides,
            genome,
            samples,
            frame,
            pairs,
            compare,
        )
        inputs = [path for path in named if path]
        supplied = {FRAME: frame} if frame else {}
        with (
            claim(out, OUTPUTS, overwrite=overwrite, inputs=inputs, supplied=supplied) as folder,
            connected(scheduler),
        ):
            files = ScreenFiles(
                data,
                guides=guides,
                genome=genome,
                calls=calls,
                labels=labels,
                samples=samples,
                perturbation_key=perturbation_key,
                numeric_keys=request.numeric_keys,
            )
            _analyse(
                files,
                request,
                folder,
                title=files.title,
                flags=flags,
                inputs=inputs,
                reuse=SavedRun(reuse.expanduser()) if reuse else _earlier_run(folder.path),
                model_options=None if no_model else model_options,
                n_top_genes=n_top_genes,
                fdr=fdr,
                reference=reference,
                contrasts=contrast or None,
                reference_group=reference_group,
                pseudobulk=pseudobulk,
                pairs=listed,
                cis_distance=cis_distance,
                gene_sets=sets,
                compare=other,
                modality=modality,
                max_steps=max_steps,
                seed=seed,
                accelerator=accelerator,
                **keys,
                **vars(hypothesis),
            )


@app.command
def plan(
    data: list[Path],
    /,
    *,
    log2_fold_change: float = -1,
    n_cells: int | None = None,
    n_controls: int | None = None,
    n_guides: int | None = None,
    n_replicates: int | None = None,
    n_targets: int | None = None,
    depth: float = 1,
    n_calls: int | None = None,
    genes: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    alternative: Literal["two-sided", "greater", "less"] = "two-sided",
    fdr: float = 0.05,
    perturbation_key: str | None = None,
    control: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    guides: Path | None = None,
    labels: tuple[Path, ...] = (),
    samples: Path | None = None,
    layer: str | None = None,
    batch_key: str | None = None,
    guide_key: str | None = None,
    replicate_key: str | None = None,
    pairing: Literal["paired", "unpaired"] | None = None,
    moi: Literal["low", "high"] | None = None,
    size_factor_key: str | None = None,
    out: Path | None = None,
    overwrite: bool = False,
    traceback: bool = False,
) -> None:
    """Say what an experiment could find, and whether more cells, reads, guides or replicates help most.

    The noise is that of a pilot or, with neither --perturbation-key nor guides, of untreated cells.

    Parameters
    ----------
    data
        Raw counts, as for scident run.
    log2_fold_change
        The change to find. The default is a halving.
    n_cells
        The cells of one target, over all replicates. This and the other sizes are the pilot's by default.
    n_controls
        The control cells.
    n_guides
        The guides of one target.
    n_replicates
        The donors, animals or wells of one target.
    n_targets
        The number of targets.
    depth
        The UMIs of a cell, as a multiple of the pilot's.
    n_calls
        How many pairs of a target and a gene you expect to find. The more, the less strict is the FDR.
    genes
        The genes that will be tested. By default, all that are expressed.
    alternative
        Whether you will test only for a rise (greater) or only for a fall (less).
    fdr
        The false discovery rate.
    perturbation_key, control, guides, labels, samples, layer, batch_key, guide_key, moi, size_factor_key
        As for scident run.
    replicate_key
        The obs column with the donor, animal or well.
    pairing
        Whether each replicate will give both perturbed cells and controls. For untreated cells, the default
        is that it will.
    out
        A folder for the two tables and their figures.
    overwrite
        Replace an earlier plan in that folder.
    traceback
        Show where in the code a failure arose, for a bug report.
    """
    with _failures_in_one_line(traceback, plan):
        from scident import Design
        from scident._command_design import Request
        from scident._command_plan import planned
        from scident.io._screen_files import ScreenFiles

        roles = {
            "layer": layer,
            "batch_key": batch_key,
            "guide_key": guide_key,
            "replicate_key": replicate_key,
        }
        roles |= {"size_factor_key": size_factor_key, "moi": moi, "perturbation_key": perturbation_key}
        keywords = Design(perturbation_key="").keywords | roles
        keywords |= {"control": list(control), "paired": None if pairing is None else pairing == "paired"}
        request = Request(keywords, {}, may_be_untreated=True)
        files = ScreenFiles(
            data,
            guides=guides,
            labels=labels,
            samples=samples,
            perturbation_key=perturbation_key,
            numeric_keys=request.numeric_keys,
        )
        sizes = {"n_cells": n_cells, "n_controls": n_controls, "n_guides": n_guides, "n_targets": n_targets}
        sizes |= {"n_replicates": n_replicates, "n_calls": n_calls}
        test = genes or None, alternative, fdr
        inputs = [path for path in (*data, *labels, guides, samples) if path]
        print(planned(files, request, *test, log2_fold_change, depth, sizes, out, overwrite, inputs))


def _analyse(
    files: ScreenFiles,
    request: Request,
    folder: ResultsFolder,
    *,
    title: str,
    flags: Mapping[str, Any],
    model_options: Mapping[str, Any] | None,
    inputs: Sequence[Path] = (),
    reuse: SavedRun | None = None,
    further_files: Mapping[str, Writer] | None = None,
    **settings: Any,
) -> None:
    """Read, analyse and write. If the model's options are ``None``, no model is trained."""
    from scident import analyse
    from scident.report._outputs import INTERIM_PAGE, PAGE, interim_page, writers
    from scident.report._record import checksums, recorded

    trains = False

    def show_tests(results: Results) -> None:
        nonlocal trains
        trains = True
        name = INTERIM_PAGE if PAGE in folder.finished else PAGE
        try:
            folder.write_interim(name, interim_page(_advising_in_flags(results), title))
            print(f"The tests are done. Read {folder.path / name} while the model trains.", file=sys.stderr)
        except Exception as error:  # it is only a preview, and the run's results must not be lost to it
            print(f"The report will be written after training: {_describe(error)}", file=sys.stderr)

    request.check(files)
    print(f"Reading {title}", file=sys.stderr)
    adata, design, assignment, stages = request.read(files, reuse)
    read = checksums([*files.paths, *(x for x in inputs if x.expanduser().is_file())]) if inputs else {}
    options = {"train": model_options is not None, **(model_options or {}), **settings}
    checkpoint = folder.path / _CHECKPOINT
    options |= {"assignment": assignment, "checkpoint": checkpoint, "reuse": reuse}
    results = analyse(adata, design, before_training=show_tests, **options)
    record = replace(
        results.record,
        command=shlex.join(["scident", *sys.argv[1:]]),
        flags=recorded(flags),
        inputs=read,
        stages=stages | results.record.stages,
    )
    results = _advising_in_flags(replace(results, record=record))
    print(results.summary())
    print("Writing the results", file=sys.stderr)
    folder.write({**writers(results, title), **(further_files or {})})
    if trains:
        checkpoint.unlink(missing_ok=True)
    print(f"Open {folder.path / PAGE}. The other results are beside it.")


def _earlier_run(folder: Path) -> SavedRun | None:
    """Return the results that are about to be replaced, if there are any and they open."""
    from scident.report._reopening import SavedRun

    try:
        return SavedRun(folder)
    except (OSError, ValueError):
        return None


def _options(command: Callable[..., None] = run) -> list[str]:
    return list(inspect.signature(command).parameters)


def _advising_in_flags(results: Results) -> Results:
    """Return the same results, whose page and summary are worded as the console is."""
    from scident.report import Results

    class Advising(Results):
        def cautions(self) -> list[str]:
            return [as_flags(line, _options()) for line in super().cautions()]

        def diagnostics(self) -> str | None:
            text = super().diagnostics()
            return text and as_flags(text, _options())

    return Advising(**vars(results))


@contextmanager
def _failures_in_one_line(traceback: bool, command: Callable[..., None] = run) -> Iterator[None]:
    try:
        with console_in_flags(_options(command)), _exiting_on_sigterm():
            yield
    except Exception as error:
        if traceback:
            raise
        sys.exit(f"scident: {as_flags(' '.join(_describe(error).splitlines()), _options(command))}")


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Unwind when a scheduler ends the job, so that the checkpoint is saved and scratch files are cleared."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def _describe(error: Exception) -> str:
    if isinstance(error, ValueError | OSError | FloatingPointError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"The run ran out of memory. Give it more, or lower --n-top-genes. {error}".strip()
    return f"{type(error).__name__}: {str(error).rstrip('.')}. Add --traceback to see where this arose."


def _dash_hint(words: list[str]) -> str | None:
    """Say how to pass a value that was taken for an option.

    >>> _dash_hint(["run", "--control", "NT", "-Dox"])
    'If -Dox is a value, join it to its flag: --control=-Dox'
    """
    flag = None
    for word in words:
        if word.startswith("--"):
            flag = word.partition("=")[0]
        elif flag and re.match(r"-[^\d.]", word):
            return f"If {word} is a value, join it to its flag: {flag}={word}"
    return None


def main() -> None:
    """Run a command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be beyond the console's alphabet
    try:
        app(sys.argv[1:], exit_on_error=False)
    except CycloptsError:  # it has been printed
        sys.exit(_dash_hint(sys.argv[1:]) or 1)
