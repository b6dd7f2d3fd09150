"""Retrieval metrics, verification metrics, calibration and re-ranking, computed from embeddings."""
