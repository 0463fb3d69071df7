import pytest

from olmo_resume.config import load_config
from olmo_resume.errors import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load this text or these bytes as `run.yaml`, from an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def load(content="run_name: test", *overrides, **options):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / "run.yaml").write_bytes(content)
        return load_config("run.yaml", overrides, **options)

    return load


@pytest.fixture
def refusal(load):
    """The message with which this config is refused."""

    def refusal(*arguments):
        with pytest.raises(ConfigError) as caught:
            load(*arguments)
        return str(caught.value)

    return refusal
