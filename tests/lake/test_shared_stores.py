"""What Amazon's S3 and NFS do, and a local server or disk does not. Both are mocks, on this machine."""

import errno
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pyarrow import fs

import raybench as rb
from raybench.lake import reader, s3
from raybench.lake.storage import LocalStorage


class Bucket(BaseHTTPRequestHandler):
    """An empty bucket that wants one key and one region."""

    def do_GET(self):
        key, region = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", self.headers["Authorization"]).groups()
        if region != self.server.region:
            self.answer(301, "<Error><Code>PermanentRedirect</Code><Message>Elsewhere</Message></Error>")
        elif key != self.server.key:
            self.answer(400, "<Error><Code>ExpiredToken</Code><Message>Expired</Message></Error>")
        else:
            self.answer(200, "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>")

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def amazon(monkeypatch, tmp_path):
    """Sends to the mock whatever would go to Amazon."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    server.key, server.region, server.clients, connect = "first", "us-east-1", [], fs.S3FileSystem

    def to_the_mock(**options):
        server.clients.append(options)
        return connect(**options | {"endpoint_override": f"http://127.0.0.1:{server.server_port}"})

    def renew(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = x\n")

    for name in [name for name in s3.os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    files = {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys", "AWS_CONFIG_FILE": tmp_path / "config"}
    settings = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1", "no_proxy": "127.0.0.1"}
    for name, value in (files | settings).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(fs, "S3FileSystem", to_the_mock)
    monkeypatch.setattr(fs, "resolve_s3_region", lambda bucket: server.region)
    server.renew = renew
    renew("first")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


def test_a_bucket_in_another_region_than_the_default_is_found(amazon):
    amazon.region = "eu-north-1"
    assert rb.Lake("s3://bucket/lake").file_names("weights") == []
    assert [client["region"] for client in amazon.clients] == ["us-east-1", "eu-north-1"]


def test_keys_that_were_renewed_are_taken_up_and_those_that_were_not_are_refused(amazon, monkeypatch):
    lake = rb.Lake("s3://bucket/lake")
    assert lake.file_names("weights") == []
    amazon.key = "second"
    amazon.renew("second")
    assert lake.file_names("weights") == []
    amazon.key = "third"
    with pytest.raises(rb.InputError, match="ExpiredToken") as refusal:
        lake.file_names("weights")
    assert "role_arn" not in str(refusal.value)
    # Only raybench sees this profile, so that no version of AWS's SDK asks Amazon for the role.
    monkeypatch.setattr(s3, "_profile", lambda: {"role_arn": "arn:aws:iam::1:role/lab"})
    with pytest.raises(rb.InputError, match=r"role_arn.*credential_process"):
        lake.file_names("weights")


def test_the_address_can_ask_for_virtual_hosts(amazon):
    for query in ("", "?force_virtual_addressing=true"):
        assert rb.Lake(f"s3://bucket/lake{query}")._storage._filesystem
    assert [client["force_virtual_addressing"] for client in amazon.clients] == [False, True]


def test_compaction_deletes_as_many_files_at_once_as_the_store_reads(tmp_path, monkeypatch):
    lake, delete, together = rb.Lake(tmp_path), LocalStorage.delete, threading.Barrier(4, timeout=60)
    for number in range(8):
        lake.append("runs", [{"run_id": str(number)}], "sweep")
    monkeypatch.setattr(LocalStorage, "readers", 4)
    monkeypatch.setattr(LocalStorage, "delete", lambda *arguments: (together.wait(), delete(*arguments)))
    lake.compact()
    assert (len(list(tmp_path.glob("runs/*"))), lake.runs.collect().height) == (1, 8)


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    mounts = {"/": "ext4", str(tmp_path): "nfs4"}
    partitions = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    return tmp_path


def test_on_nfs_a_file_that_another_machine_merges_while_it_is_read_is_looked_for_again(nfs, monkeypatch):
    for number in range(3):
        rb.Lake(nfs).append("runs", [{"run_id": str(number)}], "sweep")

    class Stale(io.BytesIO):
        def read(self, *_):
            monkeypatch.setattr(Path, "open", real_open)
            rb.Lake(nfs).compact()
            raise OSError(errno.ESTALE, "Stale file handle")

    real_open = Path.open
    monkeypatch.setattr(Path, "open", lambda *_, **__: Stale())
    assert rb.Lake(nfs).scan("runs").collect().height == 3


def test_on_nfs_a_large_file_is_not_read_from_the_server_again(nfs, monkeypatch):
    monkeypatch.setattr(reader, "HELD_OPEN_ABOVE", 0)
    rb.Lake(nfs).append("runs", [{"run_id": "a"}], "sweep")
    rows = (lake := rb.Lake(nfs)).scan("runs")
    # An open file that has gone from the server gives nothing more.
    for file in nfs.glob("runs/*"):
        file.write_bytes(b"")
    assert rows.collect()["run_id"].to_list() == ["a"], lake
