"""A real S3 server for tests: SeaweedFS with its telemetry off. `make tools` installs it."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from pyarrow import fs

ACCESS_KEY, SECRET_KEY, REGION, BUCKET = "test-access-key", "test-secret-key", "us-east-1", "lakes"


def find_weed():
    tools = Path(__file__).resolve().parents[1] / ".venv" / "tools" / "bin"
    return shutil.which("weed") or shutil.which("weed", path=tools)


needs_s3 = pytest.mark.skipif(not find_weed(), reason="needs SeaweedFS's `weed`: run `make tools`")


class S3Server:
    """Serves the bucket `lakes` from `folder`, at `host` and nowhere else.

    `prefix` goes before the command, to run the server in a network namespace that the caller can reach.
    Give every client `environment`, which also keeps AWS's SDK from looking for instance metadata.
    """

    def __init__(self, folder, host="127.0.0.1", prefix=()):
        self.folder, self.host, self.prefix = Path(folder), host, list(prefix)
        self.ports = _free_ports(8)
        self.endpoint = f"http://{host}:{self.ports[0]}"
        self.process = None

    @property
    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": "",
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": self.host,
            "no_proxy": self.host,
        }

    def uri(self, name):
        return f"s3://{BUCKET}/{name}"

    def filesystem(self):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        return fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region=REGION,
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
            request_timeout=60,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )

    def start(self):
        """Start, or start again on the same ports and data, and wait until a write succeeds."""
        self.folder.mkdir(parents=True, exist_ok=True)
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{suffix}" for suffix in ("", ".grpc") for part in parts]
        options = {
            **dict(zip(names, self.ports, strict=True)),
            "ip": self.host,
            "ip.bind": self.host,
            "dir": self.folder,
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            "master.peers": "none",
            "master.resumeState": "false",
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 40,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
        }
        command = [*self.prefix, find_weed(), "server", *(f"-{k}={v}" for k, v in options.items())]
        # One volume for each bucket, not seven.
        env = {**os.environ, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self.folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        try:
            self._wait_until_writable()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        """Kill the server. Its data stays."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None
            for port in self.ports:
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink(missing_ok=True)

    def restart(self, down_for=0.0):
        self.stop()
        time.sleep(down_for)
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def _wait_until_writable(self):
        deadline = time.monotonic() + 90
        while True:
            try:
                filesystem = self.filesystem()
                filesystem.create_dir(BUCKET)
                # After its first write, the server blocks the next for a warm-up of 15 s.
                for _ in range(2):
                    with filesystem.open_output_stream(f"{BUCKET}/ready") as file:
                        file.write(b"ready")
                return
            except OSError as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    log = (self.folder / "weed.log").read_text(errors="replace")[-2000:]
                    raise RuntimeError(f"SeaweedFS did not start:\n{log}") from error
                time.sleep(0.1)


def _free_ports(count):
    """Below the range that outgoing connections use, so that they are still free after a restart."""
    ports = []
    for port in random.SystemRandom().sample(range(20000, 30000), 200):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("No free ports")
