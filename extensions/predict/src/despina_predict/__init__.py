"""Plain JSON and files for every model. `despina infer` and `despina score` share its ways of making tensors."""
