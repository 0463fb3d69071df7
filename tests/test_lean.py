"""Training needs few packages. A feature that needs another one names the install line."""

import gzip
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import tokenizers

from olmo_resume.commands.main import COMMANDS
from tests.conftest import OPTIONAL_PACKAGES, ROOT

pytestmark = pytest.mark.slow

# Runs each line as a command or as a training job, on two ranks, in one launch.
DRIVER = """
import contextlib, sys
from pathlib import Path
from olmo_resume import train
from olmo_resume.commands.main import main
from olmo_resume.launch.local import LocalJob

for number, line in enumerate(sys.argv[1:]):
    log, (command, *arguments) = Path(f"{number}.log"), line.split()
    if command == "train":
        codes = LocalJob(2, train.main, arguments, log=log).wait(300)
    else:
        with log.open("w") as out, contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            codes = [main([command, *arguments])]
    log.with_suffix(".code").write_text(" ".join(map(str, set(codes))))
"""
TRAIN = "train tiny.yaml --evaluators=[] --max_duration=2"
WORKING = [
    *(f"{command} --help" for command in COMMANDS),
    "init",
    "prepare tiny.yaml --tokenizer bytes --output bytes",
    "prepare tiny.yaml --tokenizer tokenizer.json --eos-id 0 --output words",
    TRAIN,
    "inspect runs/tiny --check",
    "average runs/tiny runs/tiny --output mean",
    "status runs/tiny",
    "export runs/tiny exported --format hf",
    "verify tiny.yaml --steps 4 --nproc 1 --wandb={} --model.n_layers=1 --evaluators=[]",
]
BUCKETS = "obstore boto3"
REFUSED = {
    f"{TRAIN} --save_folder=refused --wandb={{}}": "wandb",
    f"{TRAIN} --save_folder=refused --remote_save_folder=s3://bucket/run": BUCKETS,
    f"{TRAIN} --save_folder=refused --load_path=gs://bucket/run": "obstore google-auth requests",
    f"{TRAIN} --save_folder=refused --data.paths=s3://bucket/a.npy": BUCKETS,
    f"{TRAIN} --save_folder=refused --load_path=owner/model": "huggingface-hub",
    "inspect s3://bucket/run": BUCKETS,
    "prepare tiny.yaml --tokenizer owner/tokenizer --output hub": "huggingface-hub",
    f"{TRAIN} --save_folder=refused --tensorboard": "tensorboard",
    f"{TRAIN} --save_folder=refused --precision=amp_bf16 --float8={{}}": "'torchao>=0.16,<0.19'",
    "prepare a.parquet --tokenizer bytes --output table": "pyarrow",
    "prepare a.txt.gz --tokenizer bytes --output unpacked": "xopen",
    "report runs/tiny": "plotly",
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a Python that has all of this one's packages but the optional ones."""
    folder = tmp_path_factory.mktemp("lean")
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith((*OPTIONAL_PACKAGES, "__editable__")):
            (packages / entry.name).symlink_to(entry)
    (packages / "checkout.pth").write_text(str(ROOT))

    def run(*arguments, cwd=folder):
        command = [folder / "venv/bin/python", *arguments]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run.folder = folder
    return run


@pytest.fixture(scope="module")
def outcomes(python):
    """Each line's exit code and output."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    words.save(str(python.folder / "tokenizer.json"))
    (python.folder / "a.parquet").write_bytes(b"PAR1\x15")
    (python.folder / "a.txt.gz").write_bytes(gzip.compress(b"text"))
    python("-c", DRIVER, *WORKING, *REFUSED)
    return {
        line: [(python.folder / f"{number}.{end}").read_text() for end in ("code", "log")]
        for number, line in enumerate([*WORKING, *REFUSED])
    }


def test_training_and_the_commands_work(outcomes):
    assert {line: outcomes[line] for line in WORKING if outcomes[line][0] != "0"} == {}


@pytest.mark.parametrize("line", REFUSED, ids=lambda line: line.split()[0] + line.split()[-1])
def test_a_feature_that_lacks_its_package_names_the_install_line(outcomes, line):
    code, output = outcomes[line]
    assert code == "2" and "Traceback" not in output, output
    assert f"Run `pip install {REFUSED[line]}`." in output


def test_every_gpu_test_is_collected_with_no_optional_package(python, monkeypatch):
    def collected(output):
        return re.findall(r"^tests/.*::.*", output, re.MULTILINE)

    command = "-m", "pytest", "--collect-only", "-q", "-m"
    monkeypatch.setenv("REQUIRE_ALL_TESTS", "1")  # So that no failed import becomes a skip.
    lean = collected(python(*command, "gpu", cwd=ROOT))
    # In brackets, the mark is looked for in every file.
    whole = subprocess.check_output(
        [sys.executable, *command, "(gpu)"], cwd=ROOT, text=True, timeout=1800
    )
    assert lean and lean == collected(whole)
