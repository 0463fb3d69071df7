"""Object stores, through the real client: SeaweedFS for S3, and stand-ins on loopback."""

import itertools
import json
import logging
import os
import re
import ssl
import subprocess
import threading
import traceback
from urllib.parse import parse_qs, unquote, urlparse

import pytest

from olmo_resume.checkpoint import blobs
from olmo_resume.errors import StorageError, UserError
from olmo_resume.storage import objects, remote, retry, stores
from tests.checkpoint.proxy import FAULTS, proxy_to
from tests.data.helpers import dataset, surveyed, tokens, write
from tests.data.servers import Handler, serving
from tests.deadlines import give_up_at_the_first_fault
from tests.s3 import s3, use_environment  # noqa: F401

CONTENT = bytes(range(200))
DATE = "Thu, 01 Jan 2026 00:00:00 GMT"


class Store(Handler):
    """What the XML interfaces of S3, Google and Azure share, with two names a page."""

    def answer(self):
        url, server = urlparse(self.path), self.server
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        name = unquote(url.path).partition("/bucket")[2][1:]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        server.requests.append(self.path)
        server.logins.append(self.headers["Authorization"] or "")
        if url.path.endswith("/token"):
            self.reply(200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode())
        elif refusal := server.refuses(server.logins[-1]):
            self.reply(*refusal)
        elif self.command == "HEAD" and not name:
            self.reply(200, headers={"x-amz-bucket-region": "eu-north-1"})
        elif query.get("comp") == "batch":  # Azure's way to delete.
            server.files.pop(unquote(re.search(r"DELETE \S*/bucket/(\S+)", body.decode())[1]), None)
            part = "Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 202 Accepted"
            kind = {"Content-Type": "multipart/mixed; boundary=b"}
            self.reply(202, f"--b\r\n{part}\r\n\r\n--b--\r\n".encode(), kind)
        elif "delimiter" in query:
            self.reply(200, self.page(query).encode())
        elif self.command == "PUT":
            server.files[name] = server.keeps(body)
            self.reply(200, headers={"ETag": '"opaque"'})
        elif self.command == "DELETE":
            self.reply(404 if server.files.pop(name, None) is None else 204)
        else:
            self.serve(server.files.get(name))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def page(self, query):
        found = (re.match(f"{query.get('prefix', '')}[^/]+/?", name) for name in self.server.files)
        names = sorted({each[0] for each in found if each})
        first = int(query.get("continuation-token") or query.get("marker") or 0)
        if "comp" in query:
            page = "<EnumerationResults><Blobs>{}</Blobs>{}</EnumerationResults>"
            more, folder = "<NextMarker>{}</NextMarker>", "<BlobPrefix><Name>{}</Name></BlobPrefix>"
            file = f"<Blob><Name>{{}}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            file += "<Content-Length>1</Content-Length><Content-Type/></Properties></Blob>"
        else:
            page = "<ListBucketResult>{}{}</ListBucketResult>"
            more = "<NextContinuationToken>{}</NextContinuationToken>"
            folder = "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>"
            file = "<Contents><Key>{}</Key><Size>1</Size>"
            file += "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        shown = [(folder if n.endswith("/") else file).format(n) for n in names[first : first + 2]]
        return page.format("".join(shown), more.format(first + 2) if names[first + 2 :] else "")


def write_keys(path, key):
    keys = f"aws_access_key_id = {key}\naws_secret_access_key = hunter2\n"
    path.write_text(f"[test]\n{keys}aws_session_token = hunter2token\n")


@pytest.fixture
def store(monkeypatch, tmp_path):
    """Every scheme leads here, and so does every client's search for a metadata server."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    write_keys(tmp_path / "keys", "hunter2id")
    monkeypatch.setattr(stores, "_regions", {})
    with serving(Store) as server:
        server.files["a"], server.refuses, server.keeps = CONTENT, lambda _: None, lambda body: body
        settings = {
            **{f"{name}_PROFILE": "test" for name in ("S3", "R2", "WEKA")},
            **{f"{name}_ENDPOINT_URL": server.url for name in ("AWS", "R2", "WEKA")},
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys",
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_METADATA_ENDPOINT": server.url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url,
            **dict.fromkeys(("AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT"), f"{server.url}/metadata"),
            "AZURE_AUTHORITY_HOST": server.url,
            **{f"GCE_METADATA_{n}": server.url.partition("//")[2] for n in ("HOST", "IP", "ROOT")},
            "STORAGE_EMULATOR_HOST": server.url,
            "AZURE_STORAGE_ENDPOINT": server.url,
            "AZURE_STORAGE_ACCOUNT_NAME": "me",
            "AZURE_STORAGE_ACCOUNT_KEY": "aHVudGVyMg==",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        yield server
    assert not [path for path in server.requests if re.search("metadata|/latest/", path, re.I)]


def check_store(base, tmp_path):
    path = write(tmp_path / "a", tokens(800))
    names = [f"{number} é+%2B" for number in range(5)]
    assert remote.list_names(base) == []
    for name in [*names, "folder/a", "folder/deep/b"]:
        remote.upload(path, remote.join(base, name))
    assert remote.list_names(base) == [*names, "folder"]
    url = remote.join(base, names[0])
    assert surveyed([url]).fingerprint == surveyed([path]).fingerprint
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


@pytest.mark.parametrize("scheme", ["s3", "r2", "weka", "gs", "az"])
def test_each_scheme_is_read_written_and_listed_page_by_page(store, scheme, tmp_path):
    check_store(f"{scheme}://bucket/run", tmp_path)
    store.faults = iter([503, "short", "no ranges"])
    assert remote.read_range(f"{scheme}://bucket/a", 10, 20) == CONTENT[10:30]
    assert remote.list_names(f"{scheme}://bucket") == ["a", "run"]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("folder", ["base//run", "a é//b///c/run"])
def test_doubled_slashes_stay_in_a_name_as_the_first_release_wrote_them(
    store, scheme, folder, tmp_path
):
    check_store(f"{scheme}://bucket/{folder}", tmp_path)
    assert f"{folder}/folder/deep/b" in store.files
    assert remote.size(f"{scheme}://bucket//a") == 200
    store.refuses = lambda _: (403, b"<Code>AccessDenied</Code>")
    with pytest.raises(StorageError, match=r"403 \(AccessDenied\)"):
        remote.list_names(f"{scheme}://bucket/{folder}")


def test_files_are_read_and_written_on_a_real_s3_server(s3, tmp_path, monkeypatch):  # noqa: F811
    use_environment(monkeypatch, s3.environment)
    check_store(s3.url(), tmp_path)
    use_environment(monkeypatch, s3.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    with pytest.raises(StorageError, match=r"403 \(SignatureDoesNotMatch\)\. Check the cred"):
        remote.list_names(s3.url())


@pytest.mark.parametrize("fault", FAULTS)
def test_every_call_outlasts_a_fault_of_a_real_server(s3, fault, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "a").write_bytes(CONTENT)
    base, faults = s3.url(), iter(())
    calls = [
        (lambda: remote.upload(tmp_path / "a", f"{base}/a"), None),
        (lambda: remote.read_range(f"{base}/a", 0, 200), CONTENT),
        (lambda: remote.list_names(base), ["a"]),
        (lambda: remote.delete(f"{base}/a"), None),
        (lambda: remote.exists(f"{base}/a"), False),
    ]
    with proxy_to(s3) as proxy:
        use_environment(monkeypatch, proxy.environment)
        proxy.fault = lambda *_: next(faults, None)
        for call, result in calls:
            faults = iter([fault])
            assert call() == result
    assert proxy.injected[fault]


def test_a_large_file_goes_in_parts_and_its_checksum_confirms_it(s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(objects, "PART_BYTES", 5 << 20)
    (tmp_path / "a").write_bytes(content := os.urandom(11 << 20))
    with proxy_to(s3) as proxy:
        use_environment(monkeypatch, proxy.environment)
        proxy.fault = lambda _, path: "partNumber=2" in path and not proxy.injected and "throttle"
        remote.upload(tmp_path / "a", url := f"{s3.url()}/a")
        assert [method for method, _ in proxy.passed] == ["POST", *["PUT"] * 3, "POST", "HEAD"]
        assert remote.read_range(url, 0, len(content)) == content


@pytest.mark.parametrize("keeps", [lambda body: body[::-1], lambda body: b"c8\r\n" + body])
def test_a_copy_that_differs_is_removed_and_is_an_error(store, keeps, monkeypatch):
    give_up_at_the_first_fault(monkeypatch)
    store.keeps = keeps
    with pytest.raises(StorageError, match="keeps other bytes"):
        remote.upload(__file__, "gs://bucket/b")
    assert list(store.files) == ["a"]


@pytest.mark.parametrize("status", [400, 403])
def test_keys_that_are_replaced_in_the_file_are_used(store, status, tmp_path):
    remote.upload(__file__, "s3://bucket/b")
    store.refuses = lambda login: "renewed" not in login and (status, b"<Code>ExpiredToken</Code>")
    write_keys(tmp_path / "keys", "renewed")
    remote.upload(__file__, "s3://bucket/c")
    assert "c" in store.files


@pytest.mark.parametrize("meanwhile", ["", "[test]\n", "[test]\naws_access_key_id = half\n"])
def test_keys_are_waited_for_while_their_file_is_written_anew(store, meanwhile, tmp_path):
    remote.size("s3://bucket/a")
    store.refuses = lambda login: "renewed" not in login and (403,)
    (tmp_path / "keys").write_text(meanwhile)
    threading.Timer(0.3, write_keys, [tmp_path / "keys", "renewed"]).start()
    assert remote.size("s3://bucket/a") == 200


def test_a_web_server_gets_the_login_in_netrc(store, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    remote.size(f"{store.url}/bucket/a")
    assert store.logins == ["Basic bWU6aHVudGVyMg=="]


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "az"])
def test_a_proxy_of_the_environment_is_used(store, scheme, monkeypatch):
    with serving() as proxy:
        for name, value in {"http_proxy": proxy.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        root = f"{store.url}/" if scheme == "http" else f"{scheme}://"
        assert not remote.exists(f"{root}bucket/a")
    assert (proxy.requests, store.requests) == ([f"{store.url}/bucket/a"], [])


def test_a_missing_bucket_is_an_outage_to_a_requeued_job(store, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    store.refuses = lambda _: len(store.requests) < 3 and (404,)
    assert blobs.names_in("s3://bucket") == ["a"]


def test_a_profile_gives_the_endpoint_the_region_and_the_keys(store, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("S3_PROFILE")
    monkeypatch.setenv("AWS_PROFILE", "tool")
    keys = {"Version": 1, "AccessKeyId": "made", "SecretAccessKey": "hunter2"}
    (tmp_path / "made").write_text(json.dumps(keys))
    settings = f"region = eu-west-3\nendpoint_url = {store.url}\n"
    (tmp_path / "config").write_text(
        f"[profile tool]\n{settings}credential_process = cat {tmp_path / 'made'}\n"
    )
    assert stores.locate("s3://bucket/a").store.config["endpoint"] == store.url
    assert remote.size("s3://bucket/a") == 200
    assert re.search(r"Credential=made/\d+/eu-west-3/", store.logins[-1])


def test_one_scheme_takes_neither_the_endpoint_nor_the_keys_of_another(store, monkeypatch):
    with serving(Store) as other:
        other.refuses = lambda _: (403,)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", other.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
        assert remote.size("r2://bucket/a") == 200
    assert "hunter2id" in store.logins[-1]


def test_a_bucket_in_another_region_is_followed_there(store):
    moved = (301, b"", {"x-amz-bucket-region": "eu-north-1"})
    store.refuses = lambda login: "eu-north-1" not in login and moved
    assert remote.size("s3://bucket/a") == 200


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_without_keys_a_bucket_is_used_anonymously_and_no_metadata_server_is_asked(
    store, monkeypatch, scheme
):
    for name in ("S3_PROFILE", "AZURE_STORAGE_ACCOUNT_KEY"):
        monkeypatch.delenv(name)
    for search in ("botocore.credentials.InstanceMetadataProvider.load", "google.auth.default"):
        monkeypatch.setattr(search, lambda *_: store.requests.append("metadata"))
    monkeypatch.setenv("AZURE_CLIENT_ID", "half of a login")
    assert (remote.size(f"{scheme}://bucket/a"), store.logins) == (200, [""])
    remote.upload(__file__, f"{scheme}://bucket/b")
    remote.delete(f"{scheme}://bucket/b")
    assert all(path.startswith("/bucket") for path in store.requests)


@pytest.mark.parametrize(
    ("variables", "login"),
    [
        ({"STORAGE_MASTER_KEY": "aHVudGVyMg=="}, "SharedKey me:"),
        (
            {"STORAGE_CLIENT_SECRET": "hunter2", "CLIENT_ID": "c", "TENANT_ID": "t"},
            "Bearer granted",
        ),
        ({"USE_AZURE_CLI": "true"}, "Bearer from-az"),
        ({"USE_AZURE_CLI": "false", "STORAGE_USE_EMULATOR": "false"}, None),
        ({"STORAGE_MASTER_KEY": "aHVudGVyMg==", "SKIP_SIGNATURE": "true"}, None),
    ],
)
def test_azures_variables_log_in_as_obstore_documents(
    store, monkeypatch, tmp_path, variables, login
):
    answer = {"accessToken": "from-az", "tokenType": "Bearer"}
    answer["expiresOn"] = "2099-01-01 00:00:00.000000"
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(answer)}'\n")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    for name, value in variables.items():
        monkeypatch.setenv(f"AZURE_{name}", value)
    assert remote.size("az://bucket/a") == 200
    assert store.logins[-1].startswith(login) if login else store.logins == [""]


def test_half_an_azure_login_is_refused(store, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "hunter2")
    with pytest.raises(UserError, match="client_secret"):
        remote.size("az://bucket/a")
    assert store.requests == []


def test_a_private_authority_is_trusted_where_a_bundle_names_it(store, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, timeout=60)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    store.socket = context.wrap_socket(store.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.url.replace("http", "https"))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    remote.upload(key, "s3://bucket/b")
    assert store.files["b"] == key.read_bytes()  # With no chunk's framing around it.


def test_an_installed_awscrt_does_not_take_uploads_elsewhere(store, monkeypatch):
    monkeypatch.delattr("boto3.session.Session.client")  # Whose transfers would go through it.
    remote.upload(__file__, "weka://bucket/b")
    assert "b" in store.files


def log_in_to_google(store, tmp_path, monkeypatch):
    (tmp_path / "subject").write_text("of another provider")
    login = {
        **{"type": "external_account", "audience": "pool", "subject_token_type": "jwt"},
        **{"token_url": f"{store.url}/token", "credential_source": {"file": f"{tmp_path}/subject"}},
    }
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))


def test_google_credentials_need_no_project(store, tmp_path, monkeypatch):
    log_in_to_google(store, tmp_path, monkeypatch)
    assert (remote.size("gs://bucket/a"), store.logins[-1]) == (200, "Bearer granted")


def test_a_listing_below_doubled_slashes_has_the_login(store, tmp_path, monkeypatch):
    remote.list_names("s3://bucket/base//run")
    assert "Credential=hunter2id/" in store.logins[-1]
    log_in_to_google(store, tmp_path, monkeypatch)
    remote.list_names("gs://bucket/base//run")
    assert store.logins[-1] == "Bearer granted"


@pytest.mark.parametrize("fault", [403, "drop"])
def test_a_failing_store_gives_an_error_without_credentials(store, fault, monkeypatch, caplog):
    monkeypatch.setenv(retry.TIMEOUT_VARIABLE, "0.5")
    caplog.set_level(logging.DEBUG)
    store.faults = itertools.repeat(fault)
    with pytest.raises(StorageError, match="s3://bucket/failing") as error:
        remote.size("s3://bucket/failing")
    assert "hunter2" not in "".join(traceback.format_exception(error.value)) + caplog.text


def test_mistakes_in_the_setup_are_not_retried(store, monkeypatch, tmp_path):
    monkeypatch.delenv("R2_ENDPOINT_URL")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    monkeypatch.setenv("WEKA_PROFILE", "absent")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "nowhere.json"))
    for url, message in [
        ("r2://bucket/a", "R2_ENDPOINT_URL"),
        ("weka://bucket/a", "absent"),
        ("gs://bucket/a", "nowhere.json"),
        ("az://bucket/a", "AZURE_STORAGE_ACCOUNT_NAME"),
        ("s3://no such bucket/a", "Invalid bucket name"),
        ("s3://bucket/a/../b", "cannot hold `/./`"),
        ("az://bucket/a//b", "cannot hold `//`"),
        ("s3://key:hunter2@bucket/a", "^s3://bucket/a: .*login"),
    ]:
        with pytest.raises(UserError, match=message):
            remote.size(url)
    assert set(store.requests) <= {"/bucket/failing"}  # A try that the test above gave up on.
