"""The compiler turns a recording into a program of primitives, with every tensor at a fixed address.

`compiler.compile_program` is the entry point, and `compiler.Program` is the result.
"""
