"""Runs in fp8 resume bit for bit, and what cannot run in fp8 is refused at start."""

import json
import os
import signal
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torchao
from torch import nn

from olmo_resume.commands.main import main as cli
from olmo_resume.config import TrainConfig, config_from_dict
from olmo_resume.config.sections import Float8Config
from olmo_resume.engine import float8
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.launch.local import LocalJob
from olmo_resume.model.float8 import Float8Linear
from olmo_resume.train import main
from tests.model.build import OLMO2, assert_near, tiny_batch, tiny_config, tiny_model, train_once
from tests.runs import SETTINGS, Lab, assert_same_run, exact_rows, saved_bytes, write_tokens
from tests.trainer import faults

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BF16 = {"precision": "amp_bf16", "checkpoint": {"on_mismatch": "stop"}}
HYBRID = "--fsdp={sharding_strategy: HYBRID_SHARD, hybrid_sharding_num_model_replicas: 2}"
SCORE = "eval/held/CrossEntropyLoss"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One run in fp8. The MLP's first weight has two rows, which is fewer than three ranks."""
    folder = tmp_path_factory.mktemp("float8")
    held = write_tokens(folder / "held.npy", 4, seed=9)
    lab = Lab(
        folder,
        **BF16,
        float8={"recipe": "tensorwise"},
        model={"mlp_hidden_size": 2},
        activation_checkpointing="whole_layer",
        evaluators=[{"label": "held", "data": {"paths": [held]}}],
        max_duration=6,
        save_interval=2,
    )
    lab.train("straight", ranks=1)
    return lab


def with_another_torchao(argv):
    from olmo_resume.distributed import determinism

    installed = determinism._installed
    determinism._installed = lambda *names: "0.1" if "torchao" in names else installed(*names)
    return main(argv)


def test_a_killed_run_goes_on_exactly_on_uneven_shards_idle_ranks_and_replicas(lab):
    killed = partial(faults.killed_after, 3)
    lab.train("moved", ranks=3, work=killed, exit_code=-signal.SIGKILL)
    assert "This is an exact continuation" in lab.resume("moved", HYBRID, ranks=2)
    assert_same_run(lab / "straight", lab / "moved")


def test_fp8_changes_the_bits_but_no_name_and_only_then_does_torchaos_version_count(lab):
    lab.train("bf16", "--float8=null", "--stop_at=2", ranks=1)
    plain, rounded = saved_bytes(lab / "bf16/step2"), saved_bytes(lab / "straight/step2")
    assert plain.keys() == rounded.keys() and plain != rounded

    other = {"ranks": 1, "work": with_another_torchao}
    assert "torchao" not in lab.resume("bf16", "--float8=null", "--stop_at=3", **other)
    output = lab.train("other", f"--load_path={lab / 'straight/step2'}", "--dry_run", **other)
    assert f"torchao was {torchao.__version__} and is now 0.1" in output


def without_torchao(work, argv):
    for name in ["torchao", *(name for name in sys.modules if name.startswith("torchao."))]:
        sys.modules[name] = None
    return work(argv)


def test_eval_and_plan_need_no_torchao_and_training_names_its_install_line(lab):
    for command in (["eval", lab / "straight"], ["plan", lab.config, "--ranks=2"]):
        log, arguments = lab / f"{command[0]}.log", [*map(str, command), "--json"]
        assert LocalJob(1, without_torchao, cli, arguments, log=log).wait(120) == [0], (
            log.read_text()
        )
    assert (
        f'"{SCORE}": {json.dumps(lab.rows("straight")[-1][SCORE])}'
        in (lab / "eval.log").read_text()
    )
    assert "peak_bytes" in (lab / "plan.log").read_text()

    later = "--float8=null", "--stages=[{at: 4, set: {float8: {}}}]"
    output = lab.train("no", *later, ranks=1, work=partial(without_torchao, main), exit_code=2)
    assert f"Run `pip install {float8.INSTALL}`" in output and not lab.rows("no")


@pytest.mark.slow
def test_stages_turn_it_on_and_off_for_a_forks_experts_on_pieces_of_sequences(tmp_path):
    lab = Lab(
        tmp_path,
        **BF16,
        model={"custom": {"name": "examples.new_block.build_model"}, "n_layers": 1},
        context_parallel=2,
        max_duration=6,
        stages=[
            {"at": 2, "set": {"float8": {"recipe": "rowwise", "exclude": ["*.router"]}}},
            {"at": 5, "set": {"float8": None}},
        ],
    )
    lab.train("straight")
    lab.train("moved", "--stages=[]", "--stop_at=3")
    plain, staged = exact_rows(lab / "moved"), exact_rows(lab / "straight")
    same = [a["state/digest"] == b["state/digest"] for a, b in zip(plain, staged[:3], strict=True)]
    assert same == [True, True, False]
    lab.train("stopped", "--stop_at=3", ranks=4)
    lab.resume("stopped")
    assert_same_run(lab / "straight", lab / "stopped")


def test_a_later_stage_that_does_not_fit_the_model_is_refused_before_the_first_step(lab):
    later = "--stages=[{at: 4, set: {float8.exclude: [router]}}]"
    output = lab.train("typo", later, ranks=1, exit_code=2)
    assert "'router' matches no linear module" in output and not lab.rows("typo")


@pytest.mark.parametrize("precision", ["fp32", "amp_fp16"])
def test_only_bf16_goes_with_it_in_any_stage(precision):
    stage = {"stages": [{"at": 3, "set": {"float8": {}}}]}
    for fp8 in ({"float8": {}}, stage):
        with pytest.raises(ConfigError, match="float8 needs precision: amp_bf16"):
            config_from_dict(SETTINGS | fp8 | {"precision": precision})
        config_from_dict(SETTINGS | fp8 | {"precision": "amp_bf16"})


def pretend(monkeypatch, chip):
    """`chip` is an NVIDIA compute capability, or the name of an AMD architecture."""
    amd = isinstance(chip, str)
    facts = {"gcnArchName": chip} if amd else {"major": chip[0], "minor": chip[1]}
    monkeypatch.setattr(torch.version, "hip", "7.2" if amd else None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**facts))


@pytest.mark.parametrize("chip", [(8, 0), (8, 6), "gfx90a:sramecc+:xnack-"])
def test_a_gpu_without_fp8_is_refused_for_any_stage(monkeypatch, chip):
    pretend(monkeypatch, chip)
    float8.check_recipes([TrainConfig()], GPU)
    with pytest.raises(ConfigError, match="needs a GPU that computes in fp8"):
        float8.check_recipes([TrainConfig(), TrainConfig(float8=Float8Config())], GPU)


@pytest.mark.parametrize("chip", [(8, 9), (9, 0), (10, 0), "gfx942:sramecc+:xnack-"])
def test_a_width_that_a_gpu_cannot_take_is_refused_until_it_is_excluded(monkeypatch, chip):
    pretend(monkeypatch, chip)
    model = tiny_model(tiny_config(mlp_hidden_size=48))
    blocks = model.transformer.blocks
    with pytest.raises(ConfigError, match=r"0.ff_out maps 24 values to 32.*add '\*.ff_out' to"):
        float8.use_float8(Float8Config(), model, blocks, GPU)
    float8.use_float8(Float8Config(exclude=["*.ff_out"]), model, blocks, GPU)
    converted = [name for name, each in blocks[1].named_modules() if type(each) is Float8Linear]
    assert converted == ["att_proj", "attn_out", "ff_proj"]
    assert not blocks[1].ff_proj.float8_settings[1].emulate


def test_a_recipe_whose_kernel_fails_is_refused(monkeypatch):
    def fail(*_):
        raise RuntimeError("no such kernel\nand much more")

    monkeypatch.setattr(Float8Linear, "forward", fail)
    with pytest.raises(UserError, match=r"rowwise failed on small test tensors \(no such kernel\)"):
        float8.check_recipes([TrainConfig(float8=Float8Config("rowwise"))], CPU)


def test_a_forks_hooks_and_subclasses_stay_and_a_setting_that_converts_nothing_is_refused():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Sequential(Doubling(4, 4)), nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(ConfigError, match="none was found"):
        float8.use_float8(Float8Config(), model, model[:1], CPU)
    with pytest.raises(ConfigError, match="leaves no module in fp8"):
        float8.use_float8(Float8Config(exclude=["*"]), model, model, CPU)
    model[1][0].register_forward_hook(lambda *_: "hooked")
    float8.use_float8(Float8Config(), model, model, CPU)
    assert [type(layer[0]) for layer in model] == [Doubling, Float8Linear]
    assert model(torch.ones(4)) == "hooked"


def test_the_compilers_options_cannot_switch_tritons_math_library(monkeypatch):
    from triton.backends.nvidia.compiler import CUDAOptions

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.version, "hip", None)
    usual = dict(CUDAOptions().extern_libs)["libdevice"]
    assert float8.compiler_options(Float8Config("rowwise"), GPU)["emulate_precision_casts"]
    assert os.path.samefile(os.environ["TRITON_LIBDEVICE_PATH"], usual)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_recomputed_block_compiles_as_one_graph(recipe):
    config = tiny_config(**OLMO2, n_layers=1)
    model = tiny_model(config, activation_checkpointing="whole_layer")
    float8.use_float8(Float8Config(recipe), model, model.transformer.blocks, CPU)
    eager = train_once(model, *tiny_batch(config), dtype=torch.bfloat16)
    model.transformer.blocks[0].compile(backend="aot_eager", fullgraph=True)
    traced = train_once(model, *tiny_batch(config), dtype=torch.bfloat16)
    assert_near(traced, eager, 0.2)
