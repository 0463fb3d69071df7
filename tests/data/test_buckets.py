"""Object stores, through the real clients: faults and GCS against stand-ins on loopback."""

import itertools
import json
import logging
import re
import threading
import traceback
from urllib.parse import parse_qs, unquote, urlparse

import pytest

from olmo_resume.errors import StorageError, UserError
from olmo_resume.storage import remote, retry
from tests.data.helpers import dataset, surveyed, tokens, write
from tests.data.servers import Handler, serving
from tests.s3 import s3, use_environment  # noqa: F401

CONTENT = bytes(range(200))


@pytest.fixture
def fresh_clients():
    from olmo_core import io

    def forget():
        io._get_s3_client.cache_clear()
        io._get_gcs_client.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def faulty_s3(monkeypatch, tmp_path, fresh_clients):
    keys = "aws_access_key_id = hunter2id\naws_secret_access_key = hunter2\n"
    (tmp_path / "keys").write_text(f"[test]\n{keys}aws_session_token = hunter2token\n")
    with serving() as server:
        server.files["/bucket/a"] = CONTENT
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        for name in ("S3", "R2", "WEKA"):
            monkeypatch.setenv(f"{name}_PROFILE", "test")
        for name in ("AWS", "R2", "WEKA"):
            monkeypatch.setenv(f"{name}_ENDPOINT_URL", server.url)
        yield server


class Gcs(Handler):
    """The part of Google's JSON API that the client uses, for one bucket, two names a page."""

    def answer(self):
        url, files = urlparse(self.path), self.server.files
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        name = unquote(url.path.partition("/o/")[2])
        if self.command == "POST":
            body = self.rfile.read(int(self.headers["Content-Length"]))
            parts = body.split(b"\r\n" + body.partition(b"\r\n")[0])
            description, content = (part.partition(b"\r\n\r\n")[2] for part in parts[:2])
            files[json.loads(description)["name"]] = content
            return self.reply(200, description)
        if url.path.endswith("/o"):
            return self.reply(200, json.dumps(self.page(query)).encode())
        if name not in files:
            return self.reply(404, b"{}")
        if self.command == "DELETE":
            del files[name]
            return self.reply(204)
        if query.get("alt") == "media":
            return self.serve(files[name])
        self.reply(200, json.dumps({"name": name, "size": len(files[name])}).encode())

    do_GET = do_POST = do_DELETE = answer

    def page(self, query):
        found = (re.match(f"{query.get('prefix', '')}[^/]+/?", name) for name in self.server.files)
        names, first = sorted({each[0] for each in found if each}), int(query.get("pageToken", 0))
        names = [name for name in names if name.endswith("/") == query["matchGlob"].endswith("/")]
        shown = names[first : first + 2]
        return {
            "items": [{"name": name} for name in shown if not name.endswith("/")],
            "prefixes": [name for name in shown if name.endswith("/")],
            **({"nextPageToken": str(first + 2)} if names[first + 2 :] else {}),
        }


@pytest.fixture
def gcs(monkeypatch, fresh_clients):
    from google.auth.exceptions import DefaultCredentialsError

    def no_credentials(*_, **__):  # The real search would ask a cloud's metadata server.
        raise DefaultCredentialsError

    monkeypatch.setattr("google.auth.default", no_credentials)
    with serving(Gcs) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield "gs://bucket/run"


def check_store(base, tmp_path, many):
    path = write(tmp_path / "a", tokens(800))
    names = [f"{number:02d} é" for number in range(many)]
    assert remote.list_names(base) == []
    for name in [*names, "folder/a", "folder/deep/b"]:
        remote.upload(path, remote.join(base, name))
    assert remote.list_names(base) == [*names, "folder"]
    url = remote.join(base, names[0])
    assert surveyed([url])["fingerprint"] == surveyed([path])["fingerprint"]
    assert dataset([url]).read([3, 99]).digest == dataset([path]).read([3, 99]).digest
    remote.upload(write(tmp_path / "a", list(CONTENT), "uint8"), url)
    assert remote.size(url) == 200
    for start in (195, 300):
        with pytest.raises(StorageError, match="truncated"):
            remote.read_range(url, start, 10)
    remote.delete(url)
    remote.delete(url)
    assert not remote.exists(url)
    with pytest.raises(FileNotFoundError):
        remote.read_range(url, 0, 1)


def test_files_are_read_from_google_cloud_storage(gcs, tmp_path):
    check_store(gcs, tmp_path, 5)


@pytest.mark.parametrize("scheme", ["s3", "r2", "weka"])
def test_each_s3_scheme_survives_passing_faults(faulty_s3, scheme):
    faulty_s3.faults = iter([503, "short"])
    assert remote.read_range(f"{scheme}://bucket/a", 10, 20) == CONTENT[10:30]


@pytest.mark.parametrize("fault", [403, "drop"])
def test_a_failing_store_gives_an_error_without_credentials(faulty_s3, fault, monkeypatch, caplog):
    assert remote.size("s3://bucket/a") == 200
    monkeypatch.setenv(retry.TIMEOUT_VARIABLE, "0.5")
    caplog.set_level(logging.DEBUG)
    faulty_s3.faults = itertools.repeat(fault)
    with pytest.raises(StorageError, match="s3://bucket/b") as error:
        remote.upload(__file__, "s3://bucket/b")
    assert "hunter2" not in "".join(traceback.format_exception(error.value)) + caplog.text
    # The client would go on trying for minutes, and might publish the file after all.
    for thread in threading.enumerate():
        if thread.name == "remote":
            thread.join(15)
            assert not thread.is_alive()


def test_mistakes_in_the_setup_are_not_retried(faulty_s3, monkeypatch):
    monkeypatch.delenv("R2_ENDPOINT_URL")
    monkeypatch.setenv("WEKA_PROFILE", "absent")
    for url, message in [
        ("r2://bucket/a", "R2_ENDPOINT_URL"),
        ("weka://bucket/a", "absent"),
        ("s3://no such bucket/a", "Invalid bucket name"),
        ("s3://key:hunter2@bucket/a", "^s3://bucket/a: .*login"),
    ]:
        with pytest.raises(UserError, match=message):
            remote.size(url)
    assert faulty_s3.requests == []


def test_files_are_read_and_written_on_a_real_s3_server(s3, fresh_clients, tmp_path, monkeypatch):  # noqa: F811
    use_environment(monkeypatch, s3.environment)
    check_store(s3.url(), tmp_path, 55)  # The library lists 50 names a page.
    use_environment(monkeypatch, s3.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    with pytest.raises(StorageError, match=r"403\. Check the credentials"):
        remote.list_names(s3.url())
