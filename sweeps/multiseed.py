"""What does each component of the network contribute? The dual-stream paper's ablation, rows A to D, at three seeds."""

from petreid import Study
from petreid.cli import run_study

study = Study(
    "multiseed",
    points=[
        {"method": "resnet", "backbone": None, "weights": None},  # The preset's ResNet, regardless of overrides.
        {"method": "vit"},
        {"method": "dual_stream"},
        {"method": "dual_stream", "dve.block": 3, "dve.weight": 0.2},
    ],
    seeds=[7, 42, 123],
)

if __name__ == "__main__":
    run_study(study)
