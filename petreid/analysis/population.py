"""The animals behind a table's scores: how many there are, and what a random ranking of them scores."""

from dataclasses import dataclass

from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import SPLIT_LABELS, format_value
from petreid.formatting import format_count


@dataclass(frozen=True)
class Population:
    """The scored animals of one split. The fields are also the suffixes of its columns."""

    animals: int
    """The number of animals with a scored query. For validation, it is the sum over the folds."""
    chance_map: float
    chance_rank1: float


def get_population(study: StudyResults, split: str, source: str = "") -> Population | None:
    """Return the population of `split`, or of one `source` in it, unless no finished trial was scored on it."""
    animals, chance_map, chance_rank1 = (
        f"{split}_{name}/{source}" if source else f"{split}_{name}"
        for name in ("animals", "chance_map", "chance_rank1")
    )
    row = next((row for row in study.rows if row.get_values(chance_map)), None)
    if row is None:
        return None
    fold_count = len(next(iter(row.runs.values()))) if split == "val" else 1
    return Population(round(row.get_mean(animals) * fold_count), row.get_mean(chance_map), row.get_mean(chance_rank1))


def get_population_columns(study: StudyResults) -> dict[str, float]:
    """Return the populations of both splits as the columns of a data frame."""
    populations = {split: population for split in SPLIT_LABELS if (population := get_population(study, split))}
    return {f"{split}_{name}": value for split, fields in populations.items() for name, value in vars(fields).items()}


def list_population_notes(study: StudyResults, *splits: str, source: str = "") -> list[str]:
    """Return a note on each of `splits`, by default both, such as "Test: 20 animals; chance is 9.1 mAP, 5.0 Rank-1"."""
    return [
        f"{SPLIT_LABELS[split].capitalize()}: {format_population(population)}"
        for split in splits or SPLIT_LABELS
        if (population := get_population(study, split, source))
    ]


def format_population(population: Population) -> str:
    chance_map, chance_rank1 = (
        format_value(value, "test_map") for value in (population.chance_map, population.chance_rank1)
    )
    return f"{format_count(population.animals, 'animal')}; chance is {chance_map} mAP and {chance_rank1} Rank-1."
