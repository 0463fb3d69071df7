import pytest
import torch
from safetensors.torch import save

from olmo_resume.storage.safetensors import DTYPES, read_header

TENSORS = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in DTYPES}
FILE = save(TENSORS | {"empty": torch.zeros(0, 3)}, {"format": "pt"})


def header_of(content):
    return read_header(lambda start, stop: content[start:stop], len(content))


def test_it_finds_what_the_library_wrote():
    header = header_of(FILE)
    assert header.pop("empty").shape == (0, 3) and header.keys() == TENSORS.keys()
    for name, (dtype, shape, start, stop) in header.items():
        assert (dtype, shape) == (name, (2, 3))
        assert FILE[start:stop] == TENSORS[name].view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (FILE[:-1], "cut short"),
        (FILE + b"\0", "longer than"),
        (FILE[:20], "no valid"),
        (FILE.replace(b"[2,3]", b"[2,4]", 1), "misplaces"),
        (FILE.replace(b"[2,3]", b"[2.3]", 1), "no valid"),
        (FILE.replace(b'"F32"', b'"C64"', 1), "unsupported dtype 'C64'"),
    ],
    ids=range(6),
)
def test_a_header_that_does_not_fit_its_file_is_refused(content, fault):
    with pytest.raises(ValueError, match=fault):
        header_of(content)
