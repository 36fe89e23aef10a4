"""The C API: `library/` is compiled by `build`, and calls the functions of `exports`."""
