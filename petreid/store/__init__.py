"""Persistence: the output directory, which is the source of truth for results, and the disposable cache."""
