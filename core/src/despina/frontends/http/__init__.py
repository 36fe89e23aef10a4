"""HTTP/1.1: direct routes for inference and probes, and FastAPI for all else."""
