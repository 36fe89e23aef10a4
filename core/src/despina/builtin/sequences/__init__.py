"""The sequence batcher, for stateful models whose config has `sequence_batching`."""
