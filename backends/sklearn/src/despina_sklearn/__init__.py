"""Despina's backend for scikit-learn pipelines and MLflow models. Its modules are private."""
