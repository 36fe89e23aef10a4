"""The control plane: the registry of models, each version's state machine, loading and unloading."""
