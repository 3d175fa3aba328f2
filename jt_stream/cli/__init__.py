"""The `jt-stream` command: parse, call, print."""
