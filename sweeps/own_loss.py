"""Does a custom loss beat ArcFace? Edit cosface.py, and only the trials that use it are retrained."""

from pathlib import Path

from petreid import Study, grid
from petreid.cli import run_study

COSFACE = f"{Path(__file__).with_name('cosface.py')}:CosFace"

study = Study("own_loss", points=[{"loss": "arcface"}, *grid({"loss": [COSFACE], "own.margin": [0.2, 0.35]})])

if __name__ == "__main__":
    run_study(study)
