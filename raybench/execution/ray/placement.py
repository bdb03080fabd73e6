"""Says where a sweep's runs train, and refuses machines that would not train as the sweep assumes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from raybench.errors import RaybenchError
from raybench.execution.machine import Hardware
from raybench.execution.ray.messages import ResourceRequest
from raybench.execution.ray.shares import TrialSize
from raybench.protocol.comparison import Platform

ON_CORES = "--gpus-per-trial 0 trains on the cores"


@dataclass(frozen=True)
class Placement:
    """One machine, and what each of a sweep's trials gets of it."""

    hardware: Hardware
    request: ResourceRequest
    size: TrialSize

    @cached_property
    def platform(self) -> Platform:
        hardware, request = self.hardware, self.request
        platform = hardware.platform(use_gpus=self.size.gpus > 0)
        if platform.device == "cuda" or not request.scripts:
            return platform
        # A script may stop by the clock, or use as many threads as it finds cores.
        chosen = request.cpus_per_trial or request.workers
        cores = "" if chosen else f" with {_counted(hardware.cores, 'core')}"
        return platform._replace(model=hardware.processor + cores)

    def summary(self, slots: int) -> str:
        """Return the line that names the device and the slots."""
        hardware, size, on_gpus = self.hardware, self.size, self.platform.device == "cuda"
        held = [
            _counted(amount, unit) for amount, unit in ((size.gpus, "GPU"), (size.cores, "core")) if amount
        ]
        line = (
            f"Training on {self.platform.device} ({hardware.gpu_model if on_gpus else hardware.processor}): "
            f"{_counted(slots, 'slot')}{' of the cluster' * bool(self.request.address)}, "
            f"{'each ' * (slots != 1)}with {' and '.join(held)}."
        )
        if self.request.gpus_per_trial == 0:
            return line
        if on_gpus:
            return f"{line} {ON_CORES} instead."
        return (
            f"{line} {hardware.obstacle.cause}" if hardware.obstacle and not hardware.obstacle.fix else line
        )

    def warnings(self) -> Iterator[str]:
        """Yield what makes the sweep slower, or less even, than the user may expect."""
        hardware, request = self.hardware, self.request
        if self.platform.device == "cuda":
            if len({gpu.name for gpu in hardware.gpus}) > 1:
                yield (
                    f"{hardware.name} has GPUs of several models, which differ in speed and in rounding. "
                    "Choose one model with CUDA_VISIBLE_DEVICES."
                )
            if self.size.gpus < 1 and any(gpu.exclusive for gpu in hardware.gpus):
                yield (
                    f"The GPUs of {hardware.name} admit one process each, so slots can share one only under "
                    "NVIDIA's MPS. Give --gpus-per-trial 1."
                )
            return
        if request.gpus_per_trial != 0:
            if hardware.obstacle and hardware.obstacle.fix:
                yield f"No GPU is used. {' '.join(hardware.obstacle)}"
            elif hardware.usable_gpus:
                yield (
                    f"No GPU is used. {hardware.name} has {hardware.usable_gpus}, but Ray counts none. "
                    "Give `ray start` their number with --num-gpus."
                )
        if hardware.compiler_error and not request.scripts:
            yield (
                f"Lanes will be slower, because {hardware.compiler} cannot build their native kernel: "
                f"{hardware.compiler_error}. Mend it, or name another compiler with CC."
            )

    def check_gpus(self) -> None:
        """Refuse a node whose GPUs the trials would hold while each trained on one core."""
        if self.size.gpus and (obstacle := self.hardware.obstacle):
            raise RaybenchError(
                f"Ray counts GPUs on {self.hardware.name}, but runs cannot use them. {obstacle.cause}",
                f"{obstacle.fix}\n{ON_CORES}.".strip(),
            )

    def check_alike(self, other: "Placement") -> None:
        """Refuse a node whose runs would get this one's ids without being comparable to its runs."""
        ours, theirs = (_conditions(each.platform) for each in (self, other))
        if ours == theirs:
            return
        if self.platform.torch_minor != other.platform.torch_minor:
            fix = "Install the same build of torch on every node."
        elif self.size.gpus:
            fix = "Use GPUs of one model: start Ray on the other nodes with --num-gpus 0."
        elif self.hardware.processor == other.hardware.processor:
            fix = "Give every run the same number of cores with --cpus-per-trial."
        else:
            fix = "Run scripts on one kind of processor: start Ray on the other nodes with --num-cpus 0."
        raise RaybenchError(
            f"The nodes would give different numbers: {self.hardware.name} trains with {ours}, and "
            f"{other.hardware.name} with {theirs}.",
            fix,
        )


def _conditions(platform: Platform) -> str:
    return f"torch {platform.torch_minor} on {platform.model or platform.device}"


def _counted(amount: float, unit: str) -> str:
    return f"{amount:g} {unit}{'s' * (amount != 1)}"
