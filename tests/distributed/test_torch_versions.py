import pytest

from olmo_resume.distributed.torch_versions import check_version
from olmo_resume.errors import UserError
from olmo_resume.train import main
from tests.runs import Lab


@pytest.mark.parametrize(
    "version",
    ["2.10.0", "2.10.0a0+b558c986e8.nv25.11", "2.11.0+rocm7.2", "2.12.0.dev20260301", "2.13.0a0"],
)
def test_vendors_numbers_are_accepted(version):
    assert check_version(version) is None


@pytest.mark.parametrize("version", ["2.9.1+cu128", "2.9.0a0+git", "2.1.0", "1.13.1"])
def test_an_older_torch_is_refused(version):
    with pytest.raises(UserError, match=r"too old.*2\.10 to 2\.13"):
        check_version(version)


def test_a_newer_torch_is_named_as_untested():
    assert "2.14.1" in check_version("2.14.1")


def on_torch_2_9(argv):
    check_version.__defaults__ = ("2.9.1",)
    return main(argv)


def test_the_trainer_refuses_an_older_torch_on_every_rank_before_it_writes(tmp_path):
    lab = Lab(tmp_path)
    assert "torch 2.9.1 is too old" in lab.train("run", work=on_torch_2_9, exit_code=2)
    assert not (lab / "run").exists()
