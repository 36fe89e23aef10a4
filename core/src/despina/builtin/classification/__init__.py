"""Returns an output as its best classes, with their labels, for a request that asks for that."""
