"""The built-in tasks: for each a DataModule, a module and a loss, written on the public names of `core` alone."""
