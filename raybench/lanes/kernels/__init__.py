"""The kernels replay a program. Each is a subclass of `interpreter.Interpreter`.

`native` runs one lane at a time in C, on a CPU. `batched` runs all lanes at once in torch, on any device.
"""
