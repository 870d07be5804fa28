"""A jaxpr's time and memory, without compiling it: its kernels, their order, and their prices."""
