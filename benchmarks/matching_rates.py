"""Measure a search's false alarm rate and the pre-flight check's rejection rates on a sweep's test photos.

    python benchmarks/matching_rates.py DIR

It reads the trials' stored embeddings, and runs no model.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
from PIL import Image

from petreid.analysis.loading import open_directories
from petreid.analysis.trials import Trial, read_trials
from petreid.audits.corruptions import CORRUPTIONS
from petreid.data.image_io import load_photo
from petreid.evaluation.calibration import DEFAULT_FALSE_ALARM_RATE, Calibration
from petreid.matching.image_quality import QualityIssue, detect_quality_issue

GALLERY_SAMPLE_COUNT = 200
BOOTSTRAP_SAMPLE_COUNT = 2000
IMAGE_SIZE = 224


def simulate_searches(trial: Trial, split: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the result of every query, for each of many galleries with a random half of the animals removed."""
    embeddings = trial.read_arrays("embeddings")
    val, query, gallery = (split[split["split"] == name] for name in ("val", "query", "gallery"))
    calibration = Calibration.from_validation(val, embeddings["val"], trial.record.data.name)
    query_ids, gallery_ids = query["identity"].to_numpy(), gallery["identity"].to_numpy()
    similarities = embeddings["query"] @ embeddings["gallery"].T
    similarities[query["digest"].to_numpy()[:, None] == gallery["digest"].to_numpy()] = -1
    animals, rng = np.unique(gallery_ids), np.random.default_rng(0)
    for _ in range(GALLERY_SAMPLE_COUNT):
        kept_ids = rng.permutation(animals)[: len(animals) // 2]
        is_kept = np.isin(gallery_ids, kept_ids)
        threshold = calibration.compute_threshold(DEFAULT_FALSE_ALARM_RATE, is_kept.sum(), len(kept_ids))
        if threshold.score is not None:
            likely = similarities[:, is_kept].max(axis=1) > threshold.score
            correct = gallery_ids[is_kept][similarities[:, is_kept].argmax(axis=1)] == query_ids
            yield pd.DataFrame(
                {"animal": query_ids, "present": np.isin(query_ids, kept_ids), "likely": likely, "correct": correct}
            )


def format_rate(outcomes: pd.Series, animals: pd.Series) -> str:
    """Format the mean of `outcomes` with its 95% bootstrap interval over the query animals."""
    counts = outcomes.groupby(animals).agg(["sum", "size"]).to_numpy()
    indices = np.random.default_rng(0).integers(len(counts), size=(BOOTSTRAP_SAMPLE_COUNT, len(counts)))
    successes, totals = counts[indices].sum(axis=1).T
    low, high = np.quantile(successes / totals, [0.025, 0.975])
    return f"{outcomes.mean():.1%} ({low:.1%} to {high:.1%})"


def compute_verdict_rates(trial: Trial, split: pd.DataFrame) -> dict[str, str]:
    if not (samples := list(simulate_searches(trial, split))):
        return {"false alarms": "uncalibrated"}
    searches = pd.concat(samples, ignore_index=True)
    present, absent = searches[searches["present"]], searches[~searches["present"]]
    return {
        "false alarms": format_rate(absent["likely"], absent["animal"]),
        "found as a likely match": format_rate(present["likely"] & present["correct"], present["animal"]),
        "listed first": format_rate(present["correct"], present["animal"]),
    }


def compute_preflight_rates(paths: pd.Series) -> pd.DataFrame:
    """Corrupt the photos at 224 pixels, as in the audit, so that only clean ones can be rejected for their size."""
    rng, issues = np.random.default_rng(0), []
    for photo in (load_photo(path, IMAGE_SIZE) for path in paths):
        square = photo.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
        images = {"clean": photo} | {name: corrupt(square, rng) for name, corrupt in CORRUPTIONS.items()}
        issues.append({name: detect_quality_issue(image) for name, image in images.items()})
    return pd.DataFrame(
        {issue.name.lower(): (pd.DataFrame(issues) == issue).mean().map("{:.1%}".format) for issue in QualityIssue}
    )


if __name__ == "__main__":
    trials = [trial for trial in read_trials(open_directories(sys.argv[1:])) if trial.done]
    splits = [trial.directory.read_split(trial.record) for trial in trials]
    names = [f"{trial.record.settings['method']} {trial.record.trial}" for trial in trials]
    print(pd.DataFrame(map(compute_verdict_rates, trials, splits), names).to_string(), end="\n\n")
    query_paths = splits[0].loc[splits[0]["split"] == "query", "path"]
    print(f"The pre-flight check on {len(query_paths)} queries")
    print(compute_preflight_rates(query_paths).to_string())
