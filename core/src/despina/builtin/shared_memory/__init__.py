"""Lets clients pass tensors through system and CUDA shared memory."""
