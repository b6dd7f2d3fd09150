"""Is ArcFace the right loss? The dual-stream paper's comparison, each loss at its published settings."""

from petreid import Study, grid
from petreid.cli import run_study

study = Study(
    "losses",
    points=grid({"loss": ["arcface", "triplet", "circle", "multi_similarity"]}),
    seeds=[7, 42, 123],
)

if __name__ == "__main__":
    run_study(study)
