"""The command `despina check`, which loads models with no port open and reports every fault."""
