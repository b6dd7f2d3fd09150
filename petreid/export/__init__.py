"""Exported models: self-contained directories with their calibration and model card."""
