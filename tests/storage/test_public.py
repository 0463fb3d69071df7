"""Loads from places that anyone may read, and that answer in their own ways."""

import pytest

from olmo_resume.compat.detect import open_foreign
from olmo_resume.errors import StorageError
from tests.checkpoint.helpers import lone_world, make_store
from tests.compat.support import FORMATS, assert_same_bits, tensors_of
from tests.data.servers import Handler, serving
from tests.runs import Lab, saved_bytes
from tests.s3 import use_environment


class Unlistable(Handler):
    """S3 without the right to list: whatever is not a file is refused."""

    def serve(self, content):
        return self.reply(403) if content is None else super().serve(content)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Gives a function that publishes a folder, and returns its URL by each scheme."""

    def publish(folder):
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            server.files[f"/open/step1/{file.relative_to(folder)}"] = file.read_bytes()
        return "s3://open/step1", f"{server.url}/open/step1"

    with serving(Unlistable) as server:
        files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), f"{tmp_path}/no")
        use_environment(monkeypatch, files | {"AWS_ENDPOINT_URL": server.url})
        yield publish


def test_a_run_goes_on_from_a_bucket_that_refuses_missing_keys(bucket, tmp_path):
    lab = Lab(tmp_path, max_duration=2, save_interval=1, spikes={"action": "rollback"})
    lab.train("a", ranks=1)
    for name, url in zip("bc", bucket(lab / "a/step1"), strict=True):
        assert "Resuming" in lab.train(name, f"--load_path={url}", ranks=1)
        assert saved_bytes(lab / name) == saved_bytes(lab / "a")


def test_olmos_does_too_and_a_wrong_name_is_not_taken_for_an_empty_folder(bucket, golden, tmp_path):
    folder = golden / FORMATS["unsharded"]
    with lone_world() as world:
        for url in bucket(folder):
            assert not make_store(world, tmp_path).catalog_at(url).current
            assert_same_bits(tensors_of(open_foreign(url)), tensors_of(open_foreign(folder)))
            with pytest.raises(StorageError, match=r"403.*and the name"):
                open_foreign(url.replace("step1", "step2"))
