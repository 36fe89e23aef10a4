"""Serves on Amazon SageMaker: its port, its multi-model API, and `despina sagemaker`."""
