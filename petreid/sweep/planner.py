"""Turns settings into jobs: selects each trial's photos, and computes its id."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from petreid.config.precision import supports_int8
from petreid.config.recipe import VERSION, Recipe
from petreid.config.sections import SplitSettings
from petreid.config.settings import Precision, Settings
from petreid.cropping.cropper import Cropper
from petreid.data.loading import read_photos
from petreid.data.splits import Split, split_photos
from petreid.errors import InputError, format_suggestion
from petreid.formatting import format_count
from petreid.hashing import compute_hash
from petreid.store.cache import Cache
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import DataRecord, TrialRecord
from petreid.sweep.options import Options
from petreid.sweep.resolution import RecipeResolver
from petreid.training.job import Job
from petreid.training.trial_data import (
    compute_scoring_key,
    compute_training_key,
    get_prompt_nouns,
    group_training_rows,
    list_training_groups,
)


@dataclass(frozen=True)
class SerializedSplit:
    """A split, with the file content and the record that the output directory stores for it."""

    split: Split

    @cached_property
    def parquet(self) -> bytes:
        content: bytes = self.split.table.to_parquet(index=False)
        return content

    @cached_property
    def record(self) -> DataRecord:
        split, digest = self.split, hashlib.sha256(self.parquet).hexdigest()[:16]
        return DataRecord(
            name=split.name, synthetic=split.synthetic, cohort=split.cohort, split=digest, skipped=len(split.skipped)
        )


@dataclass(frozen=True)
class DataSummary:
    """The hashes and counts of the photos that one trial uses."""

    training_key: str
    species_key: str
    """The hash of the training animals' species, which only prompts read."""
    groups_key: str | None
    """The hash of the training photos' groups, if any, which only `whitening.emphasis=auto` reads."""
    scoring_key: str
    animal_count: int
    """The number of training animals."""
    train_count: int
    val_count: int
    test_count: int


@dataclass(frozen=True)
class PlannedTrial:
    """A worker's job, with the split and the counts that only the driver needs."""

    job: Job
    split: SerializedSplit
    data: DataSummary

    @property
    def table(self) -> pd.DataFrame:
        return self.split.split.table


class Planner:
    """Reads the photos once, and plans any number of trials on them. It writes nothing to the output directory."""

    def __init__(self, options: Options, precision: Precision, cache: Cache, *, has_gpu: bool = False) -> None:
        self._options, self._cache = options, cache
        self._gpu_precision = precision if has_gpu else None
        self._output_path = options.out_path
        self._photos = read_photos(options.sources, cache)
        self._resolver = RecipeResolver(precision, cache)
        self._splits: dict[SplitSettings, SerializedSplit] = {}
        self._summaries: dict[str, DataSummary] = {}
        self.notes: list[str] = []
        """Messages for the user about the trials planned so far."""

    def plan_trials(self, requested: Iterable[Settings]) -> list[PlannedTrial]:
        """Return one trial per fold of each of the `requested` settings, deduplicated by trial id."""
        trials = [self._plan_trial(fold) for settings in requested for fold in _expand_folds(settings)]
        return list({trial.job.trial: trial for trial in trials}.values())

    def _plan_trial(self, settings: Settings) -> PlannedTrial:
        if settings.precision == "auto" and self._gpu_precision:  # The resolver could choose int8, which needs a CPU.
            settings = settings.model_copy(update={"precision": self._gpu_precision})
        split, recipe = self._get_split(settings.split), self._resolver.resolve_recipe(settings)
        data = self._get_data_summary(split, recipe)
        _validate_animal_count(data.animal_count, recipe)
        weight_revisions = {
            file.repository: file.revision for file in recipe.weight_files if file.repository and file.revision
        }
        data_key = _compute_data_key(data, recipe)
        record = TrialRecord(
            trial=recipe.compute_trial_id(data_key),
            settings=recipe.get_effective_settings(),
            recipe=VERSION,
            weights={name: spec.fingerprint for name, spec in recipe.encoders.items()},
            revisions=weight_revisions | recipe.detector_revisions,
            code={key: plugin.source for key, plugin in recipe.code.items()},
            data=split.record,
        )
        job = Job(
            record=record,
            recipe=recipe,
            data_key=data_key,
            scoring=data.scoring_key,
            output_directory=self._output_path,
            cache_directory=self._cache.root if self._options.cache or not self._options.cluster_address else None,
            cache_gb=settings.cache.max_gb,
            checkpoint_seconds=settings.checkpoint.seconds,
        )
        return PlannedTrial(job, split, data)

    def _get_split(self, settings: SplitSettings) -> SerializedSplit:
        if settings not in self._splits:
            # The test animals of these splits remain test animals.
            previous_paths = OutputDirectory(self._output_path).list_split_paths()
            self._splits[settings] = SerializedSplit(split_photos(self._photos, settings, previous_paths))
        return self._splits[settings]

    def _get_data_summary(self, split: SerializedSplit, recipe: Recipe) -> DataSummary:
        train = recipe.settings.train
        key = compute_hash(split.record.split, recipe.framing, train.min_photos, train.max_photos)
        if key not in self._summaries:
            self._summaries[key] = _summarize_data(split.split.table, recipe, self._cache)
            if train.min_photos > 1:
                self.notes.append(_describe_min_photos(split.split.table, self._summaries[key], train.min_photos))
        return self._summaries[key]


def validate_plugin_settings(requested: Iterable[Settings], plan: Sequence[PlannedTrial]) -> None:
    """Reject an `own.*` setting that no plug-in of `plan` reads."""
    used_keys = {key for trial in plan for key in trial.job.record.settings if key.startswith("own.")}
    if unused_keys := {f"own.{name}" for settings in requested for name in settings.own} - used_keys:
        key = min(unused_keys)
        raise InputError(f"No plug-in has a parameter for {key}.{format_suggestion(key, sorted(used_keys))}")


def validate_precision(plan: Sequence[PlannedTrial], *, has_gpu: bool) -> None:
    precisions = {trial.job.recipe.settings.precision for trial in plan}
    if "fp16" in precisions and not has_gpu:
        raise InputError("precision=fp16 needs a GPU. On a CPU, use fp32 or bf16.")
    if "int8" in precisions and (has_gpu or not supports_int8()):
        raise InputError(
            "precision=int8 needs an x86 CPU. Use precision=auto, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )


def _expand_folds(settings: Settings) -> list[Settings]:
    folds = [0] if settings.split.refit else range(settings.split.folds)
    return [settings.model_copy(update={"split": settings.split.model_copy(update={"fold": fold})}) for fold in folds]


def _summarize_data(table: pd.DataFrame, recipe: Recipe, cache: Cache) -> DataSummary:
    rows_by_label, cropper = group_training_rows(table, recipe.settings.train), Cropper.from_recipe(recipe, cache)
    groups = list_training_groups(table, rows_by_label)
    return DataSummary(
        training_key=compute_training_key(table, rows_by_label, cropper),
        species_key=compute_hash(get_prompt_nouns(table, rows_by_label)),
        groups_key=compute_hash(groups) if groups else None,
        scoring_key=compute_scoring_key(table, cropper),
        animal_count=len(rows_by_label),
        train_count=sum(map(len, rows_by_label)),
        val_count=int((table["split"] == "val").sum()),
        test_count=int(table["split"].isin(["query", "gallery"]).sum()),
    )


def _compute_data_key(data: DataSummary, recipe: Recipe) -> str:
    """Hash the data that can change this recipe's model, and no other."""
    key = compute_hash(data.training_key, data.species_key) if recipe.has_prompts else data.training_key
    if data.groups_key and recipe.settings.whitening.emphasis == "auto":
        return compute_hash(key, data.groups_key)
    return key


def _describe_min_photos(table: pd.DataFrame, data: DataSummary, min_photos: int) -> str:
    removed_count = table["identity"][table["split"] == "train"].nunique() - data.animal_count
    removed = format_count(removed_count, "animal") if removed_count else "no animal"
    remaining = f"{format_count(data.animal_count, 'animal')} with {data.train_count} photos are left"
    return f"train.min_photos={min_photos} removed {removed}: {remaining}."


def _validate_animal_count(animal_count: int, recipe: Recipe) -> None:
    min_photos, batch_p = recipe.settings.train.min_photos, recipe.settings.batch.p
    if animal_count >= (batch_p if recipe.method.trains else 1):
        return
    animals = format_count(animal_count, "animal")
    fixes = [f"--set batch.p={animal_count}"] if animal_count >= 2 else []
    if min_photos > 1:
        animals += f" with at least {min_photos} photos"
        fixes.append("lower train.min_photos")
    raise InputError(
        f"Training has {animals}, and a batch needs batch.p={batch_p}. "
        f"Add animals, or {', or '.join(fixes) or '--set method=zero_shot'}."
    )
