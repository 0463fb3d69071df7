import re

import pytest

from olmo_resume.config import (
    config_from_dict,
    config_to_dict,
    config_to_yaml,
    load_config,
    read_yaml,
)
from olmo_resume.config.changes import compare
from olmo_resume.config.dump import plain
from olmo_resume.config.validate import check_trainable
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


def test_a_key_in_a_urls_path_is_dropped_too(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", key := "hf_AllLettersAndNoDigits")
    url = f"https://host/{key}/a.npy"
    assert redact(url) == "https://host/***/a.npy"
    stored = config_to_dict(config_from_dict({"data": {"paths": [url]}}))
    assert stored["data"]["paths"] == ["https://host/${oc.env:HF_TOKEN,hidden}/a.npy"]


def test_a_login_with_a_slash_is_refused_unshown(monkeypatch):
    monkeypatch.setattr("olmo_resume.storage.stores._open", lambda *_: pytest.fail("sent"))
    with pytest.raises(UserError, match=r"^s3://bucket/x: .*cannot hold a login"):
        remote.size("s3://KEY:abc/def@bucket/x")


def stored_arguments(section, **args):
    entry = {"name": "mine.Own", "args": args}
    values = {"model": {"custom": entry}} if section == "model" else {section: [entry]}
    stored = config_to_dict(config_from_dict(values))[section]
    return (stored["custom"] if section == "model" else stored[0])["args"]


@pytest.mark.parametrize("section", ["model", "callbacks", "sinks"])
def test_a_typed_secret_is_known_by_its_name_or_its_look(section):
    secrets = {
        **dict.fromkeys(("api_key", "apiKey", "password", "token", "webhook_url"), "hunter2"),
        **{"pin_secret": 20250101, "auth": ["me", "hunter2"], "slack_token": "xx-hunter2-yy"},
        "headers": {"X-Api-Key": "hunter2", "X": "Bearer hunter2hunter2"},
        "to": "https://hooks.example.com/hunter2",
        "database": "host=db password=hunter2",
        "anything": "sk-hunter2hunter2hunter2",
        "client_secret": "hunter2-again",
        "command": "login --as hunter2-again",
    }
    assert not re.search("hunter2|20250101", str(stored_arguments(section, **secrets)))


def test_settings_that_only_sound_like_secrets_are_kept():
    args = {"text_key": "content", "key": "train/CrossEntropyLoss", "eos_token": "</s>"}
    args |= {"token": 7, "max_tokens": 100, "use_auth": True, "password_file": "/etc/mine"}
    args |= {"revision": "0123456789abcdef0123", "name": "allenai/OLMo-2-0425-1B"}
    assert stored_arguments("model", **args) == args


def test_a_new_key_is_no_change_and_a_new_variant_is_one(tmp_path, monkeypatch):
    def stored(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return config_to_dict(load_config(path))

    (path := tmp_path / "config.yaml").write_text(
        "model: {custom: {name: mine.Own, args: {a: '${oc.env:WEBHOOK}', b: '${oc.env:VARIANT}',"
        " c: '${oc.env:PLACE}/x'}}}"
    )
    first = stored(WEBHOOK="https://host/one?two", VARIANT="wide-model", PLACE="/scratch/me")
    assert "host" not in str(first) and "wide-model" not in str(first)
    assert first["model"]["custom"]["args"]["c"] == "/scratch/me/x"
    assert compare(first, stored(WEBHOOK="https://host/three")) == []
    bare = plain(load_config(path))  # As a checkpoint that did not hide them has them.
    assert compare(bare, stored()) == []
    for old in (first, bare):
        (change,) = compare(old, stored(VARIANT="deep-model"))
        assert change.kind != "operational" and not re.search("host|-model", str(change))


def test_a_stored_config_asks_for_the_secrets_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBHOOK", "https://host/one")
    (path := tmp_path / "config.yaml").write_text(
        "{precision: fp32, data: {paths: [a]},"
        " sinks: [{name: mine.Own, args: {url: '${oc.env:WEBHOOK}', api_key: hunter2}}]}"
    )
    path.write_text(config_to_yaml(config := load_config(path)))
    monkeypatch.delenv("WEBHOOK")
    with pytest.raises(UserError, match="set the variable WEBHOOK"):
        check_trainable(load_config(path))
    monkeypatch.setenv("WEBHOOK", "https://host/one")
    with pytest.raises(UserError, match=r"Pass --sinks\.0\.args\.api_key=VALUE"):
        check_trainable(load_config(path))
    check_trainable(again := load_config(path, ["--sinks.0.args.api_key=hunter2"]))
    assert again == config
