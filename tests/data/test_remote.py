import itertools
import logging
import threading
import traceback

import pytest

from olmo_resume.data.identity import differences
from olmo_resume.errors import DataError, StorageError, UserError
from olmo_resume.storage import remote, retry, web
from tests.data.helpers import dataset, surveyed, tokens, write
from tests.data.servers import Handler, Mirrors, serving
from tests.deadlines import give_up_at_the_first_fault, until

CONTENT = bytes(range(200))


@pytest.fixture
def server():
    with serving() as server:
        server.files |= {"/a": CONTENT, "/empty": b""}
        yield server


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_paths_and_file_urls_are_read_and_written(tmp_path, scheme):
    (tmp_path / "source").write_bytes(CONTENT)
    target = remote.join(f"{scheme}{tmp_path}", "new folder", "a")
    remote.upload(tmp_path / "source", target)
    assert (remote.size(target), remote.read_range(target, 5, 3)) == (200, CONTENT[5:8])
    assert remote.list_names(f"{scheme}{tmp_path}/new folder") == ["a"]
    with pytest.raises(StorageError, match="ends before byte 201"):
        remote.read_range(target, 199, 2)
    remote.delete(target)
    remote.delete(target)
    assert not remote.exists(target)


def test_join_keeps_a_query_at_the_end():
    assert remote.join("https://host/run/?k=v", "a b", "c") == "https://host/run/a%20b/c?k=v"
    assert remote.join("s3://bucket/run/", "a b") == "s3://bucket/run/a b"


def test_files_are_read_from_a_web_server(server):
    assert [remote.size(f"{server.url}/{name}") for name in ("a", "empty")] == [200, 0]
    assert remote.read_range(f"{server.url}/a", 190, 10) == CONTENT[190:]
    assert remote.exists(f"{server.url}/a") and not remote.exists(f"{server.url}/b")
    with pytest.raises(StorageError, match="truncated"):
        remote.read_range(f"{server.url}/a", 200, 1)


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "cut", "short", "shifted"])
def test_a_passing_fault_is_retried_and_its_bytes_are_not_used(server, fault):
    server.faults = iter([fault, fault])
    assert remote.read_range(f"{server.url}/a", 10, 20) == CONTENT[10:30]
    assert len(server.requests) == 3


@pytest.mark.parametrize("fault", [503, 403, 404, "drop", "cut", "short", "hang"])
def test_a_lasting_fault_ends_in_an_error_without_credentials(server, fault, monkeypatch, caplog):
    if fault not in (403, 404):  # These end the call with no deadline.
        monkeypatch.setenv(retry.TIMEOUT_VARIABLE, "0.3")
    caplog.set_level(logging.DEBUG)
    server.faults = itertools.repeat(fault)
    url = server.url.replace("//", "//user:hunter2@") + "/a?signature=hunter2"
    with pytest.raises(FileNotFoundError if fault == 404 else StorageError) as error:
        remote.read_range(url, 0, 10)
    assert f"{server.url}/a" in str(error.value)
    assert "hunter2" not in "".join(traceback.format_exception(error.value)) + caplog.text


def test_a_token_file_that_is_replaced_on_the_server_is_not_read(server):
    server.files["/t"] = tokens(80).tobytes()
    data = dataset([f"{server.url}/t"])
    data.read([0])
    server.files["/t"] = tokens(80, seed=1).tobytes()
    with pytest.raises(StorageError, match="/t was replaced"):
        data.read([0])


class Chunked(Handler):
    def reply(self, status, body=b"", headers=None, promised=None):
        self.send_response(status)
        for name, value in {"Transfer-Encoding": "chunked", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))


class OddlyDated(Handler):
    def send_header(self, name, value):
        if name != "ETag":
            super().send_header(name, "last week" if name == "Last-Modified" else value)


@pytest.mark.parametrize("handler", [Chunked, OddlyDated, Mirrors])
def test_servers_that_answer_in_their_own_ways_give_the_same_data(handler, tmp_path):
    local = dataset([write(tmp_path / "t", tokens(40_000))])
    with serving(handler) as server:
        server.files["/t"] = tokens(40_000).tobytes()
        data = dataset([f"{server.url}/t"])
        assert all(data.read([n]).digest == local.read([n]).digest for n in range(0, 5000, 999))


@pytest.mark.parametrize("edit", [lambda old: old[:-2] + b"\0\1", lambda old: old + old[:16]])
def test_a_file_that_is_edited_past_its_start_is_not_taken_for_a_mirrors(edit):
    with serving(Mirrors) as server:
        server.files["/t"] = tokens(40_000).tobytes()
        data = dataset([f"{server.url}/t"])
        server.files["/t"] = edit(server.files["/t"])
        with pytest.raises(StorageError, match="/t was replaced"):
            data.read([0])


def test_a_server_without_ranges_serves_only_small_files(server, monkeypatch):
    server.faults = itertools.repeat("no ranges")
    assert remote.size(f"{server.url}/a") == 200
    assert remote.read_range(f"{server.url}/a", 10, 20) == CONTENT[10:30]
    monkeypatch.setattr(web, "_MOST_SKIPPED_BYTES", 5)
    server.faults = iter(["no ranges"])
    assert remote.read_range(f"{server.url}/a", 10, 20) == CONTENT[10:30]
    server.faults = itertools.repeat("no ranges")
    give_up_at_the_first_fault(monkeypatch)
    with pytest.raises(StorageError, match="ignores range requests"):
        remote.read_range(f"{server.url}/a", 10, 20)


def test_a_file_that_is_replaced_is_not_read_as_the_old_one(server):
    size, version = remote.version(url := f"{server.url}/a")
    assert (size, remote.read_range(url, 1, 2, version)) == (200, CONTENT[1:3])
    server.files["/a"] = CONTENT[::-1]
    with pytest.raises(StorageError, match="was replaced"):
        remote.read_range(url, 1, 2, version)


def test_a_signed_address_and_a_login_reach_the_server_as_given(server):
    server.files["/a%2Fb+c"] = CONTENT
    url = server.url.replace("//", "//me:p%40ss@") + (target := "/a%2Fb+c?sig=x%2By&n=1")
    assert remote.size(url) == 200
    assert (server.requests, server.logins) == ([target], ["Basic bWU6cEBzcw=="])


def test_what_cannot_work_is_refused_at_once(server, monkeypatch):
    for call, url in [
        (remote.size, "gopher://127.0.0.1/a"),
        (remote.size, "http://127.0.0.1:port/a"),
        (remote.list_names, server.url),
        (remote.delete, f"{server.url}/a"),
    ]:
        with pytest.raises(UserError):
            call(url)
    monkeypatch.setenv(retry.TIMEOUT_VARIABLE, "soon")
    with pytest.raises(UserError, match=retry.TIMEOUT_VARIABLE):
        remote.size(f"{server.url}/a")
    assert server.requests == []


def test_a_write_never_overtakes_one_that_was_given_up(monkeypatch):
    monkeypatch.setenv(retry.TIMEOUT_VARIABLE, "0.1")
    began, release, done = threading.Event(), threading.Event(), []

    def write():
        began.set()
        release.wait(60)
        done.append("write")

    def give_up_a_write():
        with pytest.raises(StorageError):
            retry.with_retries("write", "a", write)
        return began.is_set()

    until(give_up_a_write)  # On a busy machine, a write can be given up before it begins.
    with pytest.raises(StorageError):
        retry.with_retries("delete", "a", lambda: done.append("too early"))
    release.set()
    monkeypatch.delenv(retry.TIMEOUT_VARIABLE)
    retry.with_retries("delete", "a", lambda: done.append("delete"))
    assert done == ["write", "delete"]


def test_a_remote_copy_is_the_same_data(server, tmp_path):
    path, url = write(tmp_path / "a", tokens(100_000)), f"{server.url}/t.npy?key=hunter2"
    server.files["/t.npy"] = tokens(100_000).tobytes()
    here, there = surveyed([path]), surveyed([url])
    assert here.fingerprint == there.fingerprint and differences(here, there) == []
    data = dataset([url])
    assert data.read([7, 12_499]).digest == dataset([path]).read([7, 12_499]).digest
    assert "hunter2" not in str([there, data.sources([0])])
    server.files["/t.npy"] = tokens(100_000, seed=1).tobytes()
    assert "other content" in differences(here, surveyed([url]))[0]
    with pytest.raises(DataError, match=r"/b\.npy does not exist"):
        surveyed([f"{server.url}/b.npy"])


def test_files_are_sized_and_read_concurrently(server):
    server.files |= {f"/{n}": tokens(8, n).tobytes() for n in range(16)}
    server.before_reply = threading.Barrier(16, timeout=30).wait  # Answers only 16 at a time.
    batch = dataset([f"{server.url}/{n}" for n in range(16)]).read(range(16))
    assert batch.input_ids.tolist() == [tokens(8, n).tolist() for n in range(16)]
