"""Says whether a process that has used a GPU can serve another job, and frees its memory for the wait."""

import sys

import torch

KEEP_THEIR_MEMORY = ("jax", "tensorflow", "cupy")
"""These frameworks give a GPU's memory back only when their process ends."""

_damaged = False


def mark_damaged() -> None:
    """Note that torch's CUDA state may be inconsistent, so that this process serves no further job."""
    global _damaged
    _damaged = True


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on a device, as a timing must."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release() -> bool:
    """Give back the GPU memory that torch has cached, and return whether the process is fit for reuse."""
    if _damaged or any(name in sys.modules for name in KEEP_THEIR_MEMORY):
        return False
    if torch.cuda.is_initialized():
        try:
            # After a device-side assertion every call fails, even if the job caught the first error.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
    return True
