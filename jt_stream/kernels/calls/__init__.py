"""How a kernel is compiled and called: its operands, `jt.code`, and the native loop."""
