"""Keeps what each run of a script prints, as `logs/runs/<run id>.log` in the lake."""

from contextlib import suppress
from pathlib import Path

from raybench.engine.log import local_logs_folder
from raybench.errors import RaybenchError
from raybench.lake import Lake
from raybench.lake.logs import RUN_LOGS


class RunOutputs:
    """Appends to each run's file as its output arrives. A lake on S3 gets the file when the run ends."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._open: set[str] = set()
        self._begun: set[str] = set()

    def _path(self, run_id: str) -> Path:
        return local_logs_folder(self._lake) / Path(RUN_LOGS).name / f"{run_id}.log"

    def append(self, run_id: str, text: str) -> None:
        path = self._path(run_id)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # What an earlier sweep's attempt printed is not this run's output.
            with path.open("a" if run_id in self._begun else "w", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise RaybenchError(f"Cannot write {path}: {error.strerror}.", "Check the disk.") from None
        self._begun.add(run_id)
        self._open.add(run_id)

    def publish(self, run_id: str) -> None:
        if run_id in self._open and "://" in self._lake.location:
            with suppress(FileNotFoundError):
                self._lake.put_file(f"{RUN_LOGS}/{run_id}.log", self._path(run_id).read_bytes())
        self._open.discard(run_id)

    def publish_unfinished(self) -> None:
        for run_id in list(self._open):
            self.publish(run_id)
