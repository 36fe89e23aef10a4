"""`despina score`: runs a model on every row of a table, a chunk of columns at a time."""
