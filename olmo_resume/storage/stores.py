"""Opens the obstore store that a URL lies in, with the settings that each cloud's own tools read.

botocore and google-auth find the credentials, since obstore knows no AWS profiles and few of
Google's kinds of login, and obstore's providers for them pass those on. Every store is told how to
log in, even if that is not at all: left to itself, obstore would ask a metadata server.
"""

import logging
import os
import re
import threading
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from obstore.store import AzureStore, GCSStore, S3Store

from olmo_resume.errors import UserError, may_pass_by_itself, require
from olmo_resume.storage.files import redact
from olmo_resume.storage.retry import TransientError, drop_queries, timeout_seconds
from olmo_resume.storage.slashes import DoubleSlashListing

_SETTINGS = ("AWS_", "S3_", "R2_", "WEKA_", "GOOGLE_", "STORAGE_", "AZURE_", "OLMO_")
# obstore's variables for each kind of login, in the order in which it prefers them.
_AZURE_LOGINS = {
    "bearer_token": ("AZURE_STORAGE_TOKEN",),
    "access_key": tuple(f"AZURE_STORAGE_{kind}_KEY" for kind in ("ACCOUNT", "ACCESS", "MASTER")),
    "workload_identity": ("AZURE_FEDERATED_TOKEN_FILE",),
    "client_secret": ("AZURE_STORAGE_CLIENT_SECRET", "AZURE_CLIENT_SECRET"),
    "sas_token": ("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    "azure_cli": ("AZURE_USE_AZURE_CLI",),
    "managed_identity": ("AZURE_OBJECT_ID", "AZURE_MSI_RESOURCE_ID"),
}
_FABRIC = ("TOKEN_SERVICE_URL", "WORKLOAD_HOST", "SESSION_TOKEN", "CLUSTER_IDENTIFIER")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_opening = threading.Lock()
_regions: dict[str, str] = {}  # Of the buckets that are not where the profile says.
_was_signed: dict[object, bool] = {}  # For each store that has been open, with its settings.

# Below this level they print request headers, which hold keys and session tokens.
for _name in ("botocore", "google.auth"):
    logging.getLogger(_name).setLevel(logging.WARNING)


class Connection(NamedTuple):
    store: Any
    signed: bool  # With credentials that may since have been replaced.
    listing: DoubleSlashListing | None = None  # Where the store cannot list.


class Place(NamedTuple):
    """A key, and the connection to its bucket."""

    key: str
    store: Any
    signed: bool
    listing: DoubleSlashListing | None


def locate(url: str, *, patient: bool = False) -> Place:
    """A `patient` store waits for an answer as long as a large part may take to send."""
    scheme, root, key = _split(url)
    settings = tuple(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    known = scheme, root, settings
    try:
        with _opening:
            connection = _open(scheme, root, patient, settings)
    except (UserError, TransientError):
        raise
    except Exception as error:  # The libraries' errors have no common base.
        cause = drop_queries(str(error).partition("\n")[0]).rstrip(".")
        # Settings that have worked are right: their file is being written anew, or its disk fails.
        if known in _was_signed or (isinstance(error, OSError) and may_pass_by_itself(error)):
            raise TransientError(cause) from None
        raise UserError(f"Cannot reach {redact(url)}: {cause}. Check the settings.") from None
    if _was_signed.get(known) and not connection.signed:
        _open.cache_clear()
        raise TransientError("the credentials have gone since the job started")
    _was_signed[known] = connection.signed
    return Place(key=key, **connection._asdict())


def reconnect(url: str, *, find_region: bool) -> None:
    """Have the next call read the credentials anew."""
    scheme, root, _ = _split(url)
    bucket = root.partition("/")[0]
    if find_region and scheme in ("s3", "r2", "weka"):
        try:
            answer = _s3_client(scheme, bucket)[0].head_bucket(Bucket=bucket)
        except Exception as error:  # A refusal names the region too.
            answer = getattr(error, "response", None) or {}
        headers = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        if region := headers.get("x-amz-bucket-region"):
            _regions[f"{scheme}://{bucket}"] = region
    _open.cache_clear()


def _split(url: str) -> tuple[str, str, str]:
    """The scheme, what the store is opened on, and the key within it.

    That is the bucket, and the name as far as the middle of its last `//`.
    """
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.rstrip("/").partition("/")
    if "@" in bucket or ":" in bucket or "?" in rest or "#" in rest:
        raise UserError(
            f"{redact(url)}: a bucket URL cannot hold a login, `?` or `#`. "
            "Give credentials through the environment or a profile."
        )
    if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII):
        raise UserError(f"Invalid bucket name in {redact(url)}. Check its spelling.")
    key = key.lstrip("/")
    if {".", ".."} & set(key.split("/")):
        raise UserError(f"{redact(url)}: a name in a bucket cannot hold `/./` or `/../`.")
    above, slashes, key = key.rpartition("//")
    if slashes and scheme == "az":
        raise UserError(f"{redact(url)}: a name on Azure cannot hold `//`.")
    return scheme, f"{bucket}/{above}/" if slashes else bucket, key


@lru_cache(256)
def _open(scheme: str, root: str, patient: bool, _settings: object) -> Connection:
    seconds = timeout_seconds()
    client: dict[str, Any] = {
        "allow_http": True,
        "timeout": timedelta(days=1),  # `with_retries` bounds the whole call, by its size.
        "read_timeout": timedelta(seconds=min(seconds / 3, 30) + 600 * patient),
    }
    retries = {
        "retry_timeout": timedelta(seconds=min(seconds / 4, 60) + 240 * patient),
        "backoff": {"max_backoff": timedelta(seconds=min(max(seconds / 8, 0.11), 5))},
    }
    openers: dict[str, Any] = {"gs": _google, "az": _azure}
    return openers.get(scheme, _s3)(scheme, root, client_options=client, retry_config=retries)


def _trust(client_options: dict[str, Any], bundle: str | None) -> None:
    if bundle := bundle or os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE"):
        files = sorted(Path(bundle).glob("*.[0-9]")) if os.path.isdir(bundle) else [Path(bundle)]
        client_options["root_certificate"] = b"\n".join(file.read_bytes() for file in files)


def _s3_client(scheme: str, bucket: str) -> tuple[Any, Any]:
    """A client that knows the endpoint and the region, and its session. Neither seeks keys."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    profile, endpoint = (
        os.getenv(f"{scheme.upper()}_{end}") for end in ("PROFILE", "ENDPOINT_URL")
    )
    if scheme != "s3" and not (profile and endpoint):
        names = f"{scheme.upper()}_PROFILE and {scheme.upper()}_ENDPOINT_URL"
        raise UserError(f"Cannot reach {scheme}://{bucket}. Set {names}.")
    session = Session(profile=profile or None)
    client = session.create_client(
        "s3",
        region_name=_regions.get(f"{scheme}://{bucket}"),
        endpoint_url=None if scheme == "s3" else endpoint,
        use_ssl=not int(os.getenv("OLMO_NO_SSL") or 0),
        config=Config(
            signature_version=UNSIGNED,
            retries={"total_max_attempts": 1},
            connect_timeout=5,
            read_timeout=10,
        ),
    )
    return client, session


def _s3(scheme: str, root: str, **options: Any) -> Connection:
    bucket, _, above = root.partition("/")
    require(f"{scheme}://{bucket}", "boto3", "boto3")
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import CredentialRetrievalError
    from obstore.auth.boto3 import Boto3CredentialProvider

    client, session = _s3_client(scheme, bucket)
    endpoint = client.meta.endpoint_url.rstrip("/")
    if scheme != "s3" or _LOOPBACK.fullmatch(urlsplit(endpoint).hostname or ""):
        session.get_component("credential_provider").remove("iam-role")  # Good only at Amazon.
    try:
        credentials = session.get_credentials()
    except CredentialRetrievalError as error:  # Of a credential_process, or a container's agent.
        raise TransientError(f"no credentials from {error.kwargs['provider']}") from None

    provider: Any = _no_aws_keys
    if credentials:  # obstore asks again five minutes before they lapse, so once a minute.
        provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=6))

    def auth_headers(url: str) -> dict[str, str]:
        request = AWSRequest("GET", url)
        if credentials:
            signer = S3SigV4Auth(credentials.get_frozen_credentials(), "s3", config["region"])
            signer.add_auth(request)
        return dict(request.headers)

    virtual = (client.meta.config.s3 or {}).get("addressing_style") == "virtual"
    bucket_url = endpoint.replace("://", f"://{bucket}.", 1) if virtual else f"{endpoint}/{bucket}"
    if whole := virtual or bool(above):  # Then obstore adds only a slash and the key.
        endpoint = f"{bucket_url}/{quote(above)}" if above else bucket_url
    region = client.meta.region_name
    config: Any = {
        "endpoint": endpoint,
        "aws_endpoint_url_s3": endpoint,  # Or that variable would redirect r2 and weka too.
        "region": "us-east-1" if region in (None, "aws-global") else region,
        "virtual_hosted_style_request": whole,
        "skip_signature": credentials is None,
        "disable_bulk_delete": True,  # Some look-alikes lack it.
    }
    _trust(options["client_options"], bundle := session.get_config_variable("ca_bundle"))
    store = S3Store(bucket, config=config, credential_provider=provider, **options)
    listing = DoubleSlashListing(
        bucket_url=bucket_url, prefix=f"{above}/", auth_headers=auth_headers, ca_bundle=bundle
    )
    return Connection(store, signed=bool(credentials), listing=listing if above else None)


def _google(scheme: str, root: str, **options: Any) -> Connection:
    bucket, _, above = root.partition("/")
    require(f"{scheme}://{bucket}", "google-auth requests", "google.auth", "requests")
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
    from obstore.auth.google import GoogleCredentialProvider

    emulator = os.getenv("STORAGE_EMULATOR_HOST")
    named, credentials = os.getenv("GOOGLE_APPLICATION_CREDENTIALS"), None
    try:
        if named or not emulator:
            credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    except DefaultCredentialsError:
        if named:
            raise
    except (RefreshError, TransportError):
        raise TransientError("no token from Google's login service") from None

    provider: Any = GoogleCredentialProvider(credentials) if credentials else _no_google_token

    def auth_headers(url: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {provider()['token']}"} if credentials else {}

    host = (emulator or "https://storage.googleapis.com").rstrip("/")
    bucket_url = f"{host}/{bucket}"
    # obstore asks for BASE_URL/BUCKET/KEY, and escapes the last two alike.
    config: Any = {"skip_signature": not credentials, "base_url": bucket_url if above else host}
    _trust(options["client_options"], None)
    store = GCSStore(above or bucket, config=config, credential_provider=provider, **options)
    listing = DoubleSlashListing(
        bucket_url=bucket_url, prefix=f"{above}/", auth_headers=auth_headers
    )
    return Connection(store, signed=bool(credentials), listing=listing if above else None)


def _no_aws_keys() -> dict[str, Any]:
    return {"access_key_id": "", "secret_access_key": "", "token": None, "expires_at": None}


def _no_google_token() -> dict[str, Any]:
    """obstore asks for one at a write even so, which only an emulator takes."""
    return {"token": "anonymous", "expires_at": None}


def _is_set(variable: str) -> bool:
    return os.getenv(variable, "").lower() not in ("", "0", "false", "off", "no", "n")


def _azure_login() -> str | None:
    """The machine's managed identity is used only on request, as by `az login --identity`."""
    if _is_set("AZURE_SKIP_SIGNATURE"):
        return None
    if (asked := os.getenv("AZURE_CREDENTIAL_TYPE")) not in (None, "", "auto"):
        return asked
    if all(_is_set(f"AZURE_FABRIC_{name}") for name in _FABRIC):
        return "auto"  # Fabric's login has no name, and is the first that obstore looks for.
    return next((kind for kind, names in _AZURE_LOGINS.items() if any(map(_is_set, names))), None)


def _azure(scheme: str, container: str, **options: Any) -> Connection:
    emulated = _is_set("AZURE_STORAGE_USE_EMULATOR")
    if not (os.getenv("AZURE_STORAGE_ACCOUNT_NAME") or emulated):
        raise UserError(f"Cannot reach {scheme}://{container}. Set AZURE_STORAGE_ACCOUNT_NAME.")
    _trust(options["client_options"], None)
    if login := _azure_login():
        return Connection(AzureStore(container, credential_type=login, **options), signed=True)
    if not emulated:  # The emulator has a key that everyone knows.
        options["skip_signature"] = True
    options["credential_provider"] = lambda: {"sas_token": "", "expires_at": None}
    return Connection(AzureStore(container, **options), signed=False)
