"""What the engine counts for each model version, and the metrics that models define."""
