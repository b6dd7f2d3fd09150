"""`petreid audit`: evaluates finished trials under other conditions, with one subcommand per audit."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from petreid.cli import options
from petreid.console import console, print_message, print_to_stderr
from petreid.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from petreid.analysis.aggregation import Row
    from petreid.analysis.loading import StudyResults
    from petreid.audits.runner import Auditor
    from petreid.audits.tables import AuditTables
    from petreid.rendering.tables import Table
    from petreid.store.cache import Cache

_StudyOption = Annotated[str | None, Option("--study", metavar="NAME", help="Default: the study that ran last.")]
_TrialOption = Annotated[
    str | None, Option("--trial", metavar="ID", help="Audit only this trial's settings, at all seeds.")
]

command = Typer(help="Test trials on corrupted queries, masked backgrounds and more.", no_args_is_help=True)


@command.command("corruptions")
def audit_corruptions(
    results: options.DirectoryArgument = options.DEFAULT_OUT,
    study: _StudyOption = None,
    trial: _TrialOption = None,
    cache_dir: options.CacheOption = None,
) -> None:
    """Corrupt the queries in nine ways. Each drop in score is compared with the seed noise."""
    from petreid.audits.corruptions import CorruptionAudit
    from petreid.audits.runner import select_rows
    from petreid.store.cache import Cache

    study_results, rows = select_rows(results, study, trial)
    tables = _evaluate_rows(CorruptionAudit(), study_results, rows, Cache.from_directory(cache_dir))
    _print_tables(tables.build_drop_tables(rows))


@command.command("background")
def background(
    results: options.DirectoryArgument = options.DEFAULT_OUT,
    study: _StudyOption = None,
    trial: _TrialOption = None,
    changes: options.SetOption = None,
    cache_dir: options.CacheOption = None,
) -> None:
    """Mask the background of the test photos, or the animal. --set overrides the detector's settings."""
    from petreid.audits.background import BackgroundAudit
    from petreid.audits.runner import select_rows
    from petreid.cli.crop_settings import parse_crop_settings
    from petreid.config.overrides import parse_assignments
    from petreid.store.cache import Cache

    study_results, rows = select_rows(results, study, trial)
    detector_values = {
        key: value for row in study_results.rows for key, value in row.settings.items() if key.startswith("detector.")
    }
    settings = parse_crop_settings(detector_values | parse_assignments(changes))
    cache = Cache.from_directory(cache_dir, settings.cache.max_gb)
    tables = _evaluate_rows(BackgroundAudit(settings.detector, cache), study_results, rows, cache)
    _print_tables(tables.build_matrix_tables(rows, "by what the test photos show"))


@command.command("reranking")
def audit_reranking(
    results: options.DirectoryArgument = options.DEFAULT_OUT,
    study: _StudyOption = None,
    trial: _TrialOption = None,
    k1: Annotated[int, Option(min=1, help="The size of the reciprocal neighbourhoods.")] = 20,
    k2: Annotated[int, Option(min=1, help="The number of neighbours whose sets are averaged.")] = 6,
    weight: Annotated[float, Option("--lambda", min=0, max=1, help="The weight of the original distance.")] = 0.3,
) -> None:
    """Evaluate with k-reciprocal re-ranking. It uses the stored embeddings."""
    from petreid.audits.reranking import RerankingAudit
    from petreid.audits.runner import select_rows
    from petreid.store.cache import Cache

    study_results, rows = select_rows(results, study, trial)
    auditor = RerankingAudit(k1, k2, weight)
    tables = _evaluate_rows(auditor, study_results, rows, Cache.from_directory())
    _print_tables(tables.build_matrix_tables(rows, f"with {auditor.detail}"))


@command.command("verification")
def audit_verification(
    results: options.DirectoryArgument = options.DEFAULT_OUT, study: _StudyOption = None, trial: _TrialOption = None
) -> None:
    """Show the error rates of a match threshold. They cover pairs of photos and complete searches."""
    from petreid.audits.runner import select_rows
    from petreid.audits.tables import build_verification_tables

    _print_tables(build_verification_tables(*select_rows(results, study, trial)))


@command.command("masks")
def sample_masks(
    data: options.DataOption = None,
    out: options.OutOption = options.DEFAULT_OUT,
    sample: Annotated[int, Option(min=1, help="The number of training photos to sample.")] = 400,
    seed: Annotated[int, Option(help="The seed of the sample.")] = 42,
    changes: options.SetOption = None,
    cache_dir: options.CacheOption = None,
) -> None:
    """Sample silhouettes for review. It writes a contact sheet, and a form for your verdicts."""
    from petreid.audits.mask_review import FORM_FILE, SHEET_FILE, write_sample
    from petreid.cli.crop_settings import parse_crop_settings
    from petreid.config.overrides import parse_assignments
    from petreid.cropping.cropper import Cropper
    from petreid.cropping.preview import sample_rows
    from petreid.data.loading import read_photos
    from petreid.data.splits import split_photos
    from petreid.store.cache import Cache
    from petreid.store.output_directory import OutputDirectory

    if not data:
        raise InputError("--data is required: the synthetic set has no real animals to segment.")
    settings = parse_crop_settings(parse_assignments(changes), "split")
    cache = Cache.from_directory(cache_dir, settings.cache.max_gb)
    split_paths = OutputDirectory(out.expanduser()).list_split_paths()
    table = split_photos(read_photos(data, cache), settings.split, split_paths).table
    directory = OutputDirectory.create(out).path / "audits" / "masks"
    rows = sample_rows(table[table["split"] == "train"], sample, seed)
    write_sample(Cropper("silhouette", settings.detector, cache), rows, directory)
    print_message(f"Review {directory / SHEET_FILE}", f"and fill in {directory / FORM_FILE}.")
    print_message("`petreid audit verdicts` then computes rates from that file.")


@command.command("verdicts")
def summarize_verdicts(
    form_path: Annotated[Path, Argument(metavar="FILE", help="The verdict file of `audit masks`.")],
) -> None:
    """Compute rates from your verdicts on the silhouettes. They come with Wilson intervals."""
    from petreid.audits.mask_review import build_rates_table, compute_verdict_rates
    from petreid.store.file_io import write_parquet

    rates = compute_verdict_rates(form_path)
    rates_path = form_path.with_name(f"{form_path.stem}-rates.parquet")
    write_parquet(rates_path, rates)
    print_to_stderr(f"Results: {rates_path}")
    _print_tables([build_rates_table(rates)])


def _evaluate_rows(auditor: Auditor, study: StudyResults, rows: list[Row], cache: Cache) -> AuditTables:
    from petreid.audits.runner import run_audit
    from petreid.audits.tables import AuditTables
    from petreid.store.audit_results import get_audit_path

    trials = [trial for row in rows for trial in row.done]
    scores = run_audit(auditor, trials, cache, print_to_stderr)
    print_to_stderr(f"Results: {get_audit_path(trials[0].directory, auditor.name)}")
    return AuditTables(study, scores)


def _print_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        console.print("", table)
