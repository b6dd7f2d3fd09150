"""Detects the animal in a photo, and crops or masks the photo around it."""
