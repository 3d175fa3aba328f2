"""The `jt-stream` command, which parses flags, calls the library and prints the results."""
