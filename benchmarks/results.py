"""Write the tables of `docs/results.md` from the files in `docs/results`.

    python benchmarks/results.py                     write the tables
    python benchmarks/results.py DIR NAME [STUDY]    first store an output directory's finished trials as NAME.csv

A NAME that ends in `corruptions` stores that audit's rows instead.
In the page, a line `<!-- NAME.csv: COLUMN ... -->` precedes each table.
"""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from petreid import retrieval_metrics
from petreid.config.overrides import DEFAULTS
from petreid.config.registry import METHODS
from petreid.config.sections import SplitSettings
from petreid.data.splits import split_query_gallery
from petreid.store.audit_results import METRICS, read_audit
from petreid.store.output_directory import OutputDirectory

PAGE_PATH = Path(__file__).parents[1] / "docs" / "results.md"
CSV_DIRECTORY = PAGE_PATH.with_suffix("")
QUERY_SAMPLE_COUNT = 30
COLUMN_TITLES = {
    "val_map": "Validation mAP",
    "test_map": "Test mAP",
    "test_rank1": "Test Rank-1",
    "draws_map": "Test mAP, 30 samples",
    "draws_rank1": "Rank-1, 30 samples",
    "test_auc": "AUC",
    "test_tar_1e2": "TAR at FAR 0.01",
}
SETTING_LABELS = {
    "dve.weight": "DVE at block %(dve.block)d, λ %(dve.weight)s",
    "prompt.weight": "prompts at weight %(prompt.weight)s",
    "loss": "%(loss)s",
    "batch.k": "batches of %(batch.p)d × %(batch.k)d",
    "train.min_photos": "animals with %(train.min_photos)d photos or more",
    "train.max_photos": "subsampled to %(train.max_photos)s",
    "split.refit": "refit",
}
"""The label template for each setting that differs from its default."""


def store_results(directory, name, study=None):
    rows = pd.read_parquet(directory.results_path).query("status == 'done'").dropna(axis=1, how="all")
    rows = rows[[study in (None, *studies) for studies in rows["studies"]]]
    if name.endswith("corruptions"):
        audited = read_audit(directory, "corruptions")[["trial", "condition", *METRICS]]
        rows = audited.merge(rows[["trial", "studies", "data", "method", "seed", "split.refit"]])
    rows["studies"] = rows["studies"].map(" ".join)
    if name.startswith("lion"):  # Its list of queries is not public.
        rows[["draws_map", "draws_rank1"]] = [average_query_samples(directory, trial) for trial in rows["trial"]]
    rows.to_csv(CSV_DIRECTORY / f"{name}.csv", index=False, float_format="%.6g")


def average_query_samples(directory, trial_id):
    """Return one model's mean mAP and Rank-1 over the query sets that `split.seed` 0 to 29 would sample."""
    trial = directory.get_trial(trial_id)
    test = directory.read_split(trial.read_record()).query("split in ('query', 'gallery')")
    test = test.assign(split="test", unit=test["digest"]).reset_index(drop=True)
    embeddings, scores = np.concatenate([trial.read_arrays("embeddings")[split] for split in ("query", "gallery")]), []
    for seed in range(QUERY_SAMPLE_COUNT):
        sampled = split_query_gallery(test, SplitSettings(seed=seed))
        query, gallery = (sampled[sampled["split"] == split] for split in ("query", "gallery"))
        retrieval = retrieval_metrics(
            embeddings[query.index], embeddings[gallery.index], query.identity, gallery.identity
        )
        scores.append((retrieval.map, retrieval.rank(1)))
    return np.mean(scores, axis=0)


def format_recipe(row):
    name = {"none": "fast", np.nan: row["method"]}.get(row.get("join.backbones", np.nan), "best")
    settings = DEFAULTS | row.dropna().to_dict()
    changes = [template % settings for key, template in SETTING_LABELS.items() if settings[key] != DEFAULTS[key]]
    return ", ".join([f"`{name}`", *changes])


def add_recipe_labels(rows):
    rows = rows.assign(label=rows.apply(format_recipe, axis=1), method_index=rows["method"].map([*METHODS].index))
    order = [key for key in ("split.refit", "method_index", "join.backbones", "dve.block", "dve.weight") if key in rows]
    return rows.sort_values([*order, "label"], na_position="first")


def add_condition_labels(rows):
    return rows.assign(label="`" + rows["condition"] + "`")


def render_table(file, columns):
    """Render one row per recipe or audit condition, with the mean and standard deviation over its trials."""
    rows = pd.read_csv(CSV_DIRECTORY / file).copy()  # Consolidates the columns, to avoid a fragmentation warning.
    title, rows = (
        ("Queries", add_condition_labels(rows)) if "condition" in rows else ("Recipe", add_recipe_labels(rows))
    )
    published = pd.read_csv(CSV_DIRECTORY / "published.csv").set_index(["data", "method"]).loc[rows["data"][0]]
    lines = [[title, "Trials", *(COLUMN_TITLES[column] for column in columns)], ["---", *["--:"] * (1 + len(columns))]]
    for name, trials in rows.groupby("label", sort=False):
        lines.append([name, str(len(trials)), *(_format_mean_std(trials[column]) for column in columns)])
    for method, scores in published.iterrows():
        if rows["method"].isin([method, "clip_zs"]).any():
            cells = (_format_mean_std(scores[scores.index == column.replace("draws", "test")]) for column in columns)
            lines.append([f"Published `{method}`", "", *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def render_page():
    table_pattern = r"(<!-- (\S+\.csv): (.*) -->\n)(?:\|.*\n)*"
    return re.sub(
        table_pattern, lambda match: match[1] + render_table(match[2], match[3].split()), PAGE_PATH.read_text("utf-8")
    )


def _format_mean_std(scores):
    percent = 100 * scores.dropna()
    return "" if percent.empty else f"{percent.mean():.1f}" + f" ± {percent.std():.1f}" * (len(percent) > 1)


if __name__ == "__main__":
    if sys.argv[1:]:
        store_results(OutputDirectory.open(sys.argv[1]), *sys.argv[2:])
    PAGE_PATH.write_text(render_page(), "utf-8")
