"""The data plane: a loaded model version, its instances, ensembles, and calls between models."""
