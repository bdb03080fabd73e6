import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyarrow import fs
from s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, S3Server, needs_s3

import raybench as rb
from raybench.lake import s3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with S3Server(folder) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server
    shutil.rmtree(folder)


def run_ids(location):
    return sorted(rb.Lake(location).scan("runs").collect()["run_id"])


def test_keys_in_the_address_are_not_in_the_location():
    lake = rb.Lake("s3://key:se/cr%2Bet@bucket/a/?endpoint_override=127.0.0.1:9&scheme=http")
    assert lake.location == "s3://bucket/a?endpoint_override=127.0.0.1:9&scheme=http"
    for address in ("s3://", "s3://key:hidden@", "s3://bucket/a?secret_key=hidden"):
        with pytest.raises(rb.InputError) as refusal:
            rb.Lake(address)
        assert "hidden" not in str(refusal.value)


@needs_s3
def test_two_writers_and_a_compactor_share_a_lake(server):
    location = server.uri("shared lake")

    def write(sweep):
        lake = rb.Lake(location)
        lake.check_writable()
        for number in range(8):
            lake.append("runs", [{"run_id": f"{sweep}{number}"}, {"run_id": "both"}], sweep)
            if number % 3 == 2:
                lake.compact()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    assert run_ids(location) == sorted(["both", *(f"{sweep}{n}" for sweep in "ab" for n in range(8))])
    assert rb.Lake(location).put_file("weights/a.pt", b"tensor") == f"{location}/weights/a.pt"
    with server.filesystem().open_input_file(f"{BUCKET}/shared lake/weights/a.pt") as file:
        assert file.read() == b"tensor"


@needs_s3
def test_a_lake_copied_to_s3_gives_the_same_answers(server, swept, cli):
    remote, location = server.filesystem(), server.uri("copy")
    for path in Path(swept.location).glob("*/*.parquet"):
        with remote.open_output_stream(f"{BUCKET}/copy/{path.parent.name}/{path.name}") as file:
            file.write(path.read_bytes())
    with remote.open_output_stream(f"{BUCKET}/copy/runs/junk.parquet") as file:
        file.write(b"junk")
    cli("compact", lake=location)
    assert len(remote.get_file_info(fs.FileSelector(f"{BUCKET}/copy/verdicts"))) == 1
    assert rb.query("paired_deltas", location).equals(rb.query("paired_deltas", swept))
    problems = json.loads(cli("status", "--json", lake=location).stdout)["problems"]
    assert [problem["path"] for problem in problems] == ["runs/junk.parquet"]
    cli("report", lake=location), cli("report", "-o", "local.html")
    assert Path("raybench-report.html").read_text() == Path("local.html").read_text()


@needs_s3
def test_settings_may_come_from_the_address_or_a_profile(server, monkeypatch, tmp_path):
    rb.Lake(server.uri("settings")).append("runs", [{"run_id": "a"}], "one")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert run_ids(f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}/settings") == ["a"]
    with pytest.raises(rb.InputError, match=r"(?s)refused a request.*AWS_SECRET_ACCESS_KEY"):
        rb.Lake(server.uri("settings")).check_writable()

    (tmp_path / "config").write_text(f"[profile lab]\nregion = us-east-1\nendpoint_url = {server.endpoint}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert s3._profile() == {"region": "us-east-1", "endpoint_url": server.endpoint}


@pytest.mark.slow
@needs_s3
def test_a_write_waits_out_an_outage(server):
    lake = rb.Lake(server.uri("outage"))
    lake.append("runs", [{"run_id": "before"}], "one")
    server.stop()
    restart = threading.Thread(target=server.restart, kwargs={"down_for": 10})
    restart.start()
    try:
        lake.append("runs", [{"run_id": "during"}], "one")
    finally:
        restart.join()
    assert run_ids(lake.location) == ["before", "during"]


@needs_s3
def test_a_write_to_a_server_that_stays_down_is_an_error_not_a_silent_loss(server, monkeypatch):
    """Last in this file, since it leaves the server stopped."""
    monkeypatch.setattr(s3, "OUTAGE_SECONDS", 1.0)
    monkeypatch.setattr(s3, "FIRST_CONTACT_SECONDS", 0.2)
    lake = rb.Lake(server.uri("down"))
    lake.check_writable()
    server.stop()
    started = time.monotonic()
    with pytest.raises(rb.RaybenchError, match="once it is back") as outage:
        lake.append("runs", [{"run_id": "a"}], "one")
    assert outage.value.exit_code == 1 and time.monotonic() - started > 1.0
    with pytest.raises(rb.InputError, match=r"(?s)does not answer.*AWS_ENDPOINT_URL"):
        rb.Lake(lake.location).check_writable()
