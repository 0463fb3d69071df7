"""Signs what a job's agents leave in its store. Imports no torch.

Any user who can reach the store's port can read and write it. So nothing from there is unpickled
unless it was signed with the job's key, and the store holds no secret.
"""

import hmac
import os
import pickle
import secrets
from dataclasses import dataclass, field
from typing import Any

from olmo_resume.errors import UserError

KEY_VARIABLE = "OLMO_RESUME_JOB_KEY"
_SIGNATURE_BYTES = 32


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)

    @classmethod
    def of_job(cls, *, alone: bool) -> "Key":
        """A node that is `alone` makes one up. Others have the user's, which may be empty."""
        return cls(secrets.token_bytes() if alone else os.fsencode(os.getenv(KEY_VARIABLE, "")))

    def token(self, job_id: str) -> str:
        """The password of that job's snapshots."""
        return hmac.digest(b"token " + self.secret, job_id.encode(), "sha256").hex()

    def sign(self, content: bytes) -> bytes:
        return hmac.digest(b"message " + self.secret, content, "sha256") + content

    def verify(self, signed: bytes) -> bytes:
        content = signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signed, self.sign(content)):
            raise UserError(
                "What this node read at --rdzv-endpoint was not signed with its key. Give all of "
                f"a job's nodes the same {KEY_VARIABLE}, and each job a port of its own."
            )
        return content

    def dumps(self, value: object) -> Any:
        """Bytes. The store takes them, though its annotations ask for text."""
        return self.sign(pickle.dumps(value))

    def loads(self, signed: bytes) -> Any:
        return pickle.loads(self.verify(signed))
