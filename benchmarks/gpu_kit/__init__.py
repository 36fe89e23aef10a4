"""A folder that takes the GPU tests and the GPU benchmark to a host with no network."""
