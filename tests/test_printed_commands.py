"""A command or an override that a message suggests can be pasted into a shell as it stands."""

import ast
import re
import subprocess
from dataclasses import replace

import pytest

from olmo_resume import shipped
from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.catalog import Catalog, Listing
from olmo_resume.commands.main import main
from olmo_resume.config import load_config
from olmo_resume.config.printed import shell_path
from olmo_resume.errors import OlmoResumeError, StorageError
from olmo_resume.resume.decide import Origin, StartContext, decide
from tests.conftest import ROOT
from tests.runs import Lab
from tests.shell import pasted

NAMES = ["it's my run", 'a "b" $HOME `c` ${d} \\ * #e; (f) & !g', "plain"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("trouble", ["damage", "outage"])
def test_the_overrides_that_branch_from_a_checkpoint_name_it(tmp_path, name, trouble):
    path, location = Lab(tmp_path, save_folder="run").config, str(tmp_path / name / "step5")
    config = replace(load_config(path), try_load_latest_save=True, remote_save_folder="remote")
    catalog = Catalog([Listing()], outage="It is down." if trouble == "outage" else None)
    origin = Origin(
        location=location,
        step=5,
        run_id="run",
        head=None,
        by_name=False,
        place="inside",
        saved_recipe="old",
        recipe="new",
        changed=True,
        passed_over=10 if trouble == "damage" else None,
    )
    with pytest.raises(OlmoResumeError) as refusal:
        decide(catalog, config, StartContext(time_ns=1, new_run_id="another"), origin)
    (advice,) = re.findall(r"--try_load_latest_save=.*", str(refusal.value))
    followed = load_config(path, pasted(advice))
    assert (followed.load_path, followed.try_load_latest_save) == (location, False)


@pytest.mark.parametrize("name", NAMES)
def test_the_command_that_makes_a_remote_folder_makes_it(tmp_path, name):
    remote = str(tmp_path / name)
    with pytest.raises(StorageError) as refusal:
        layout.require_mounted(remote, used=True)
    (command,) = re.findall(r"run `(.*)` if", str(refusal.value))
    subprocess.run(["bash", "-c", command], cwd=tmp_path, check=True, timeout=60)
    layout.require_mounted(remote, used=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_path_that_looks_like_an_option_is_printed_as_a_path(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["status", *pasted(shell_path("-my run"))]) == 2
    assert "-my run holds no log" in capsys.readouterr().err


def texts_for_users():
    """The package's strings but its docstrings, and the files that `init` writes."""
    for path in (ROOT / "olmo_resume").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                yield path.name, str(node.value)
    for path in (*shipped.CONFIGS.iterdir(), *shipped.SLURM.iterdir()):
        yield path.name, path.read_text()


def test_no_message_points_to_what_only_a_checkout_has():
    texts = list(texts_for_users())
    of_a_checkout = r"(?<![\w/])(docs|configs|examples|benchmarks|scripts(?!/slurm))/\w"
    assert [(name, text) for name, text in texts if re.search(of_a_checkout, text)] == []
    pages = {page for _, text in texts for page in re.findall(r"resume docs ([a-z-]+)", text)}
    assert "config" in pages and pages <= {path.stem for path in shipped.DOCS.iterdir()}
