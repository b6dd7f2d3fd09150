"""Studies and searches: plan the trials, allocate resources to the pending ones, and run them on an executor."""
