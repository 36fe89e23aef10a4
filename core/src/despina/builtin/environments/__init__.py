"""A model's own Python: EXECUTION_ENV_PATH, requirements.txt and --numpy."""
