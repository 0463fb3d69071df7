"""Names in a bucket that hold `//`, which S3 and Google keep as written and obstore cannot spell.

The store is opened on an address that ends with the first of the two slashes. That serves every
call but a listing, which is asked of the bucket itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

import requests
from obstore.exceptions import GenericError

from olmo_resume.storage.retry import TransientError, stop_if_expired, timeout_seconds


@dataclass
class StoreBelow:
    store: Any
    bucket_url: str
    prefix: str  # Of every key, with both slashes.
    login: Callable[[str], dict[str, str]]  # The headers that allow a GET of a URL.
    ca_bundle: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.store, name)

    def list_with_delimiter(self, key: str) -> dict[str, list[Any]]:
        query = {"list-type": "2", "delimiter": "/", "prefix": f"{self.prefix}{key}/"}
        found: dict[str, list[Any]] = {"common_prefixes": [], "objects": []}
        while True:
            stop_if_expired()
            page = self._get(f"{self.bucket_url}?{urlencode(query, quote_via=quote)}")
            # By the last part alone, since some look-alikes answer with the slashes merged.
            for folder in page.iterfind("{*}CommonPrefixes/{*}Prefix"):
                name = (folder.text or "").removesuffix("/").rpartition("/")[2]
                found["common_prefixes"].append(f"{key}/{name}")
            for file in page.iterfind("{*}Contents/{*}Key"):
                found["objects"].append({"path": f"{key}/{(file.text or '').rpartition('/')[2]}"})
            if not (token := page.findtext("{*}NextContinuationToken")):
                return found
            query["continuation-token"] = token

    def _get(self, url: str) -> ElementTree.Element:
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers.update(self.login(request.url or url))
            return request

        seconds = min(timeout_seconds() / 3, 30)
        try:
            answer = requests.get(url, auth=sign, timeout=seconds, verify=self.ca_bundle or True)
            page = ElementTree.fromstring(answer.content) if answer.status_code == 200 else None
        except Exception as error:  # Also those of a login service, which have no common base.
            raise TransientError(f"no listing ({type(error).__name__})") from None
        if page is None:  # In obstore's words, so that keys and regions are renewed as for it.
            raise GenericError(f"status code: {answer.status_code}: {answer.text}")
        if not page.tag.endswith("ListBucketResult"):
            raise TransientError("the answer is no listing")
        return page
