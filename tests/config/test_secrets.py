import pytest

from olmo_resume.config import (
    config_from_dict,
    config_to_dict,
    config_to_yaml,
    load_config,
    read_yaml,
)
from olmo_resume.errors import UserError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

KEY = "hf_0123456789abcdefghijklmn"


def test_secrets_are_stored_as_references_and_load_back(tmp_path, monkeypatch):
    for name, value in {"HF_TOKEN": KEY, "A_PASSWORD": "portable", "B_KEY": "hunter2!"}.items():
        monkeypatch.setenv(name, value)
    args = {"token": KEY, "logins": ["me\\hunter2! ${x}"]}
    data = {"custom_dataset": {"name": "mine.Data", "args": args}}
    config = config_from_dict({"run_name": f"x-{KEY}", "determinism": "portable", "data": data})
    stored, path = config_to_dict(config), tmp_path / "config.yaml"
    path.write_text(config_to_yaml(config))
    for text in (str(stored), path.read_text()):
        assert KEY not in text and "hunter2" not in text
    assert stored["determinism"] == "portable"
    assert load_config(path) == config
    monkeypatch.setenv("HF_TOKEN", KEY[::-1])  # A new token is no change of settings.
    assert config_to_dict(load_config(path)) == stored
    monkeypatch.delenv("HF_TOKEN")
    assert load_config(path).run_name == "x-hidden"
    assert config_from_dict(read_yaml(path)).determinism == "portable"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://user:pa'ss@host/x", "https://host/x"),
        ("at 's3://KEY:abc/def@bucket/x'.", "at 's3://bucket/x'."),
        ("s3://KEY:12/d?f@bucket/a@b", "s3://bucket/a@b"),
        ("https://u:p@ss@host/x?sig=1", "https://host/x"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("s3://bucket/a:b@c", "s3://bucket/a:b@c"),
    ],
)
def test_logins_are_dropped_and_paths_are_not(text, shown):
    assert redact(text) == shown


def test_a_login_with_a_slash_is_refused_unshown(monkeypatch):
    monkeypatch.setattr("olmo_resume.storage.stores._open", lambda *_: pytest.fail("sent"))
    with pytest.raises(UserError, match=r"^s3://bucket/x: .*cannot hold a login"):
        remote.size("s3://KEY:abc/def@bucket/x")
