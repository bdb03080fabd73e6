"""Asks NVIDIA's driver for its GPUs, and prints the answer as JSON.

It runs as a script, because a process that has initialised CUDA can no longer fork children that use it. So
it imports nothing but the standard library. It makes no context, and works while the GPUs are in use.
"""

import ctypes
import json
from typing import Any

COMPUTE_MODE, CAPABILITY_MAJOR, CAPABILITY_MINOR = 20, 75, 76
EXCLUSIVE_PROCESS = 3


class _DriverError(Exception):
    """A call of the driver failed. The message is CUDA's name for the error."""


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            raise _DriverError(name.value.decode() if name.value else f"error {status}")

    def number(self, function: str, *arguments: object, kind: Any = ctypes.c_int) -> int:
        value = kind()
        self.call(function, ctypes.byref(value), *arguments)
        return value.value

    def gpu(self, position: int) -> dict[str, Any]:
        device, name = self.number("cuDeviceGet", position), ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        major, minor, mode = (
            self.number("cuDeviceGetAttribute", attribute, device)
            for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR, COMPUTE_MODE)
        )
        return {
            "name": name.value.decode(),
            "memory": self.number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t),
            "capability": f"{major}.{minor}",
            "exclusive": mode == EXCLUSIVE_PROCESS,
        }


def _answer() -> dict[str, Any]:
    try:
        driver = _Driver()
    except OSError:
        return {}
    try:
        driver.call("cuInit", 0)
        version = driver.number("cuDriverGetVersion")
        gpus = [driver.gpu(position) for position in range(driver.number("cuDeviceGetCount"))]
    except _DriverError as error:
        return {"error": str(error)}
    return {"cuda": f"{version // 1000}.{version % 1000 // 10}", "gpus": gpus}


if __name__ == "__main__":
    print(json.dumps(_answer()))
