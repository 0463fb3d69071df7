"""The parts of the check, and the seconds that each group of them may take."""

from dataclasses import dataclass, field
from pathlib import Path

# From the script's start to the first part: unpacking wheels, and importing torch.
SETUP_SECONDS = 20
# The timed parts have the GPU to themselves. The others share it, and compile side by side.
SECONDS = {"throughput": 145, "profile": 75, "experts": 60, "checkpoint": 40, "checks": 240}
NAMES = ("throughput", "profile", "experts", "checkpoint", "verify", "resume", "kernels", "tests")

RESUME_CASES = ("wide", "dropout", "documents", "documents-dropout", "experts")
FP8_RESUME_CASES = ("fp8-tensorwise", "fp8-rowwise")
_RESUME_TEST = "tests/gpu/test_resume.py::test_a_killed_run_goes_on_exactly_on_fewer_ranks"
_KERNEL_TESTS = "tests/gpu/test_kernels.py"


@dataclass(frozen=True)
class Part:
    name: str  # One of NAMES, perhaps with a dash and more.
    arguments: list[str]  # Those that follow `python -m`.
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Group:
    """Parts that run at the same time."""

    parts: list[Part]
    seconds: float


@dataclass(frozen=True)
class Machine:
    description: str
    gpu: bool
    without_fp8: str | None  # Why fp8 cannot run here.
    without_core: str | None  # Why ai2-olmo-core cannot.
    without_transformers: str | None = None


def schedule(machine: Machine, results: Path, scratch: Path) -> list[Group]:
    """The parts write what is to be kept into `results`. `scratch` holds the sample data."""
    timed = [_throughput(machine, results), _profile(machine, results)]
    timed += [_experts(machine, results), _checkpoint(machine, results)]
    checks = [*_resumes(machine), _verify(machine, results, scratch), *_tests(machine)]
    return [
        *(Group([part], SECONDS[part.name]) for part in timed),
        Group(checks, SECONDS["checks"]),
    ]


def _throughput(machine: Machine, results: Path) -> Part:
    cases = ["bare"]
    cases += [] if machine.without_core else ["core"]
    cases += [] if machine.without_fp8 else ["float8"]
    workload = ["7b-width"] if machine.gpu else ["tiny", "--eager"]
    arguments = ["benchmarks.throughput", "--ranks=1", "--rounds=5", "--cases", *cases]
    arguments += ["--workload", *workload, f"--json={results / 'throughput.json'}"]
    return Part("throughput", arguments)


def _experts(machine: Machine, results: Path) -> Part:
    """Uncompiled, for lack of time. Most of the work is in products, which no compiler touches."""
    cases = ["merged"]
    cases += [] if machine.without_core else ["core"]
    cases += [] if machine.without_transformers else ["transformers"]
    workload = "olmoe-width" if machine.gpu else "tiny-experts"
    arguments = ["benchmarks.throughput", "--ranks=1", "--rounds=3", "--warmup=1", "--eager"]
    arguments += ["--cases", *cases, f"--workload={workload}", f"--json={results / 'experts.json'}"]
    return Part("experts", arguments)


def _profile(machine: Machine, results: Path) -> Part:
    """The shipped config, cut to a sixteenth of its layers and so of its vocabulary."""
    settings = ["--model.n_layers=2", "--model.vocab_size=6272", "--model.embedding_size=6272"]
    settings += ["--model.eos_token_id=0", "--model.pad_token_id=1", "--global_train_batch_size=8"]
    if not machine.gpu:
        settings += ["--model.d_model=64", "--model.mlp_hidden_size=64", "--compile=null"]
        settings += ["--model.max_sequence_length=32"]
    arguments = ["configs/olmo2-7b-tuned.yaml", str(results / "profile"), *settings]
    return Part("profile", ["benchmarks.step_profile", *arguments])


def _checkpoint(machine: Machine, results: Path) -> Part:
    arguments = ["benchmarks.checkpoint", "--ranks=1", "--rounds=2", "--only=save"]
    arguments += [f"--gigabytes={0.5 if machine.gpu else 0.02}"]
    return Part("checkpoint", [*arguments, f"--json={results / 'checkpoint.json'}"])


def _verify(machine: Machine, results: Path, scratch: Path) -> Part:
    """Uncompiled, since its ten starts follow one another. The config has every dropout on."""
    length = 1024 if machine.gpu else 64
    settings = [f"--data.paths=${{path.glob:'{scratch}/data/tiny/*.npy'}}"]
    settings += ["--precision=amp_bf16", "--fused_loss=true", "--model.flash_attention=true"]
    settings += ["--activation_checkpointing=whole_layer", "--data.generate_doc_lengths=true"]
    settings += [f"--model.max_sequence_length={length}"]
    settings += [f"--model.sliding_windows=[{length // 4}, -1]"]
    if machine.gpu:
        settings += ["--model.d_model=256", "--model.mlp_hidden_size=1024"]
    arguments = ["olmo_resume", "verify", "configs/tiny.yaml", *settings, "--nproc=1", "--steps=8"]
    cache = {"OLMO_RESUME_COMPILE_CACHE": str(scratch / "compiled")}
    return Part("verify", [*arguments, f"--output={results / 'verify.json'}"], cache)


def _pytest(name: str, *arguments: str) -> Part:
    # With a part for each core, a pool of compilers in each would only add its own start.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return Part(name, ["pytest", "-v", "-p", "no:cacheprovider", *arguments], environment)


def _resumes(machine: Machine) -> list[Part]:
    device = "cuda" if machine.gpu else "cpu"
    cases = RESUME_CASES if machine.without_fp8 else RESUME_CASES + FP8_RESUME_CASES
    return [_pytest(f"resume-{case}", f"{_RESUME_TEST}[{device}-{case}]") for case in cases]


def _tests(machine: Machine) -> list[Part]:
    if machine.gpu:
        kernels, shares = [_KERNEL_TESTS], 5
        rest = ["-m", "gpu", f"--ignore={_KERNEL_TESTS}", f"--deselect={_RESUME_TEST}"]
    else:
        kernels, shares = ["tests/kernels/test_interpreted.py", "-k", "twins"], 2
        rest = ["-m", "not gpu and not slow", "tests/gpu"]
    numbers = range(1, shares + 1)
    tests = [_pytest(f"tests-{n}", *rest, f"--share={n}/{shares}") for n in numbers]
    return [_pytest("kernels", *kernels), *tests]
