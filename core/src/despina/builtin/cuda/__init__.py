"""NVIDIA GPUs: finds them, reports their metrics, and passes tensors to workers by CUDA IPC."""
