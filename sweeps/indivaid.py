"""Do learned descriptions help CLIP? IndivAID's Table 2: one block per --data source, at ten seeds.

For the Stoat case, train on one source and test on another: --data A,use=train --data B,use=test.
"""

from petreid import Study, grid
from petreid.cli import run_study

RELEASED_LEARNING_RATES = {"prompt.lr": 5.5e-4, "train.backbone_lr": 8e-6}
"""The learning rates of IndivAID's released code, for the data sets that it covers. Others use the paper's values."""

study = Study(
    "indivaid",
    base={"method": "indivaid"},
    points=grid({"method": ["clip_zs", "clip_ft", "clip_reid", "indivaid"]}),
    seeds=range(42, 52),
    apart=True,
    paper_by_data={
        "MPDD": RELEASED_LEARNING_RATES | {"train.epochs": 30},
        "LionData": RELEASED_LEARNING_RATES,
        "Lion_Data_Zero": RELEASED_LEARNING_RATES,
    },
    columns=["val_map", "test_map", "test_rank1", "test_rank5", "test_rank10"],
    spread="interval",
)

if __name__ == "__main__":
    run_study(study)
