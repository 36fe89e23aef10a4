"""`despina.pad`: requests of different lengths share a batch, and their outputs are trimmed back."""
