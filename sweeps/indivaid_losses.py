"""Which losses should align images with descriptions in stage 2? IndivAID's Table 3, which it ran on NyalaData."""

from petreid import Study
from petreid.cli import run_study

study = Study(
    "indivaid_losses",
    base={"method": "indivaid"},
    points=[
        {"stage2.i2tce": 0, "stage2.i2t": 1, "stage2.t2i": 1},
        {"stage2.i2tce": 0, "stage2.i2t": 1, "stage2.t2i": 0},
        {"stage2.i2tce": 1, "stage2.i2t": 0, "stage2.t2i": 1},
        {"stage2.i2tce": 1, "stage2.i2t": 0, "stage2.t2i": 0},
    ],
    seeds=range(42, 52),
    apart=True,
    columns=["val_map", "test_map", "test_rank1"],
    spread="interval",
)

if __name__ == "__main__":
    run_study(study)
