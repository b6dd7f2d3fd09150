"""Hyperparameter search: Optuna samples the settings, and weak trials are pruned."""
