"""Identifies an animal from a photo: builds a gallery of embeddings, and searches it."""
