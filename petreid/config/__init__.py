"""Typed, immutable settings, presets, and the recipes from which trial ids are computed."""
