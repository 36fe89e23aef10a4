"""Bearer keys from a file, and Triton's restricted APIs."""
