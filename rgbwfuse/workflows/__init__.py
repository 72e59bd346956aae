"""One module for each command: it resolves the arguments, calls the library and writes the output."""
