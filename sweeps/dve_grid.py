"""Does any DVE setting beat the base model? The dual-stream paper's grid of blocks and loss weights."""

from petreid import Study, grid
from petreid.cli import run_study

study = Study(
    "dve_grid",
    points=[
        *grid({"dve.weight": [0], "seed": [7, 42, 123]}),
        *grid({"dve.block": [3, 6, 9], "dve.weight": [0.05, 0.1, 0.2, 0.5, 1.0], "seed": [42]}),
        *grid({"dve.block": [3], "dve.weight": [0.2], "seed": [7, 123]}),
    ],
)

if __name__ == "__main__":
    run_study(study)
