"""Training, embedding and scoring of one trial. The entry point, `trial.run_trial`, does not need Ray."""
