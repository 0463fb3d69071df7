import pytest

from olmo_resume.commands.prepare import prepare


@pytest.fixture
def run(tmp_path):
    def run(name, content, tokenizer="bytes", **options):
        (tmp_path / name).write_bytes(content)
        return prepare([tmp_path / name], tokenizer, tmp_path / "out", overwrite=True, **options)

    return run
