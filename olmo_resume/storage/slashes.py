"""Lists a folder whose name holds `//`, which S3 and Google keep as written.

Such names come of joining a path to a prefix that ends with a slash. obstore can read and write
them, from a store whose address ends with the first of the two slashes. But it cannot list them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from obstore.exceptions import GenericError

from olmo_resume.errors import require
from olmo_resume.storage.retry import TransientError, stop_if_expired, timeout_seconds


@dataclass(frozen=True)
class DoubleSlashListing:
    bucket_url: str
    prefix: str  # Of every key, with both slashes.
    auth_headers: Callable[[str], dict[str, str]]  # Those that allow a GET of this URL.
    ca_bundle: str | None = None

    def names_in(self, folder: str) -> set[str]:
        query = {"list-type": "2", "delimiter": "/", "prefix": f"{self.prefix}{folder}/"}
        names = set()
        while True:
            stop_if_expired()
            page = self._get(f"{self.bucket_url}?{urlencode(query, quote_via=quote)}")
            keys = [each.text or "" for each in page.iterfind("{*}Contents/{*}Key")]
            for each in page.iterfind("{*}CommonPrefixes/{*}Prefix"):
                keys.append((each.text or "").removesuffix("/"))
            # By the last part alone, since some look-alikes answer with the slashes merged.
            names |= {key.rpartition("/")[2] for key in keys}
            if not (token := page.findtext("{*}NextContinuationToken")):
                return names
            query["continuation-token"] = token

    def _get(self, url: str) -> ElementTree.Element:
        require("Listing a name with `//` in a bucket", "requests", "requests")
        import requests

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers.update(self.auth_headers(request.url or url))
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
