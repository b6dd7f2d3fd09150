"""Encoders, the heads on top of them, and saved models."""
