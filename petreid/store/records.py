"""The schemas of the JSON records in an output directory."""

from typing import Literal, Self

from pydantic import BaseModel

from petreid.config.sections import FlatSettings

Status = Literal["done", "failed", "pruned", "unfinished"]
SpreadKind = Literal["std", "interval"]
"""The spread reported with a mean over seeds: their standard deviation, or the mean's 95% confidence interval."""


class Epoch(BaseModel):
    """One point on a trial's training curves."""

    epoch: int
    """Counted from 1."""
    frozen: bool
    """Whether the backbone was frozen."""
    lr: float
    losses: dict[str, float]
    """The mean of `total` and of each of its terms."""
    val_map: float | None
    val_rank1: float | None
    seconds: float

    def get_score(self, select: str) -> float | None:
        """Return the validation metric for `select`, a value of `train.select`."""
        return self.val_rank1 if select == "rank1" else self.val_map


class DataRecord(BaseModel):
    """The photos that a trial was trained and scored on."""

    name: str
    """For display only."""
    synthetic: bool
    cohort: str
    """A hash of the photos and their split, ignoring folds. Only trials of the same cohort are comparable."""
    split: str
    """The name of the split table in the output directory's `splits/`."""
    skipped: int
    """The number of files that were skipped, such as unreadable, unlabeled or duplicate ones."""


class FileStamp(BaseModel):
    """The state of a file when it was written. The checksum is verified only if the modification time differs."""

    size: int
    crc32: int
    mtime_ns: int


class Evaluation(BaseModel):
    """The scores of a trial on a test set other than its latest."""

    data: DataRecord
    metrics: dict[str, float | None]
    model_kept: bool = True
    """False if the trial has since been trained again, so that these are the scores of other weights."""


class TrialRecord(BaseModel):
    """The settings, status and results of one trial. Its arrays are stored separately."""

    trial: str
    status: Status = "unfinished"
    error: str | None = None
    settings: FlatSettings
    """The settings that have an effect on this trial. An untrained baseline has no `seed`."""
    recipe: int
    """The value of `config.recipe.VERSION` when this trial was planned."""
    weights: dict[str, str] = {}
    """The SHA-256 of each file of pretrained weights, by setting key."""
    revisions: dict[str, str] = {}
    """The commit of each Hugging Face repository that weights came from, by repository name."""
    code: dict[str, str] = {}
    """The source code of each plug-in, by setting key."""
    data: DataRecord
    scoring: str | None = None
    """A hash of the evaluation data and the metric version from which `metrics` were computed."""
    metrics: dict[str, float | None] = {}
    """By column of `results.parquet`: `val_map`, `test_rank1` and so on."""
    earlier_evaluations: dict[str, Evaluation] = {}
    """By their value of `scoring`. `data`, `scoring` and `metrics` are those of the latest evaluation."""
    stamps: dict[str, FileStamp] = {}
    """By the name of a model file, or by `SCORING/NAME` for an array file. Version 0.1 stored none."""
    epochs: list[Epoch] = []
    best_epoch: int | None = None
    before_unfreeze: bool | None = None
    """Whether the selected model is from a frozen epoch, and so shows no effect of fine-tuning or DVE."""
    seconds: float | None = None
    """The trial's duration, summed over all its attempts."""
    cache_seconds: float | None = None
    """The part of `seconds` spent filling caches, which depends on what ran before."""
    peak_memory_gb: float | None = None
    """Peak GPU memory if a GPU was used, and otherwise the peak memory of the process."""
    model_kept: bool = True
    """Whether the weights still exist. A search deletes those of all but its best trials."""
    hardware: dict[str, str | int] = {}
    versions: dict[str, str] = {}

    def find_evaluation(self, scoring: str | None) -> Self | None:
        """Return the finished evaluation with the key `scoring`, as a shallow copy of this record."""
        if self.status == "done" and self.scoring == scoring:
            return self.model_copy()
        if scoring is None or (earlier := self.earlier_evaluations.get(scoring)) is None:
            return None
        fields = {"status": "done", "error": None, "scoring": scoring, "data": earlier.data, "metrics": earlier.metrics}
        return self.model_copy(update=fields | {"model_kept": self.model_kept and earlier.model_kept})

    def list_evaluations(self) -> list[Self]:
        """Return one record per cohort, the latest last. It is the last finished one, if the cohort has any."""
        finished = filter(None, map(self.find_evaluation, self.earlier_evaluations))
        by_cohort = {record.data.cohort: record for record in finished}
        previous = by_cohort.pop(self.data.cohort, None)
        return [*by_cohort.values(), previous if previous and self.status != "done" else self]


class StudyRecord(BaseModel):
    """The trials that a study has requested on one cohort, over all its runs."""

    name: str
    cohort: str
    base: FlatSettings
    """The settings of the base configuration, as in a trial's record but without `seed` and `split.fold`."""
    trials: list[str]
    columns: list[str] = []
    """The metrics in the study's table. If empty, the default ones."""
    spread: SpreadKind = "std"
    search: dict[str, dict[str, float]] = {}
    """For a search, the importance of each searched setting, by objective. Its `trials` are in the order tried."""
    timings: dict[str, float] = {}
    """The duration in seconds of each phase of its last run."""
    updated: float
    """The Unix timestamp of its last run."""
