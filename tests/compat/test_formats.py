"""Every format that OLMo has written loads to the same tensors."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from olmo_resume.compat.detect import latest_foreign, open_foreign
from olmo_resume.progress import Progress
from olmo_resume.storage import remote
from tests.compat.support import (
    FORMATS,
    assert_same_bits,
    edit,
    rows_of,
    serving,
    tensors_of,
    writable_copy,
)

STEP_15 = Progress(step=15, epoch=0, position=120, tokens=7680)


@pytest.fixture(scope="module")
def expected(golden):
    """The unsharded checkpoint's tensors, as torch itself reads them."""
    folder = golden / FORMATS["unsharded"]
    found = {f"model/{name}": each for name, each in torch.load(folder / "model.pt").items()}
    for name, state in torch.load(folder / "optim.pt")["state"].items():
        found |= {f"{kind}/{name}": state[kind] for kind in ("exp_avg", "exp_avg_sq")}
    return found


def test_the_expected_tensors_and_the_safetensors_copy_are_olmos(shared, expected):
    folder = shared / "olmo/golden"
    stored = load_file(folder / "checkpoints/expected.safetensors")
    assert_same_bits(expected, {n: t for n, t in stored.items() if not n.startswith("step/")})
    assert_same_bits(tensors_of(open_foreign(folder / FORMATS["safetensors"])), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("ranks", [1, 3, 40])
def test_golden_formats_load_bit_for_bit(golden, expected, format, ranks):
    source = open_foreign(golden / FORMATS[format])
    parts = [rows_of(source, rank, ranks) for rank in range(ranks)]
    for part in parts:
        source.load(part)
    found = {name: torch.cat([part[name].local for part in parts]) for name in source.specs}
    assert_same_bits(found, expected)
    assert source.description.progress == STEP_15
    assert source.description.parts["optimizer"] == {"updates": 16, "grad_norm_averages": {}}
    assert source.description.config["model"]["rope_theta"] == 500_000
    assert source.format == format.replace("safetensors", "unsharded")
    assert any("cannot" in note for note in source.notes)


def test_a_first_moment_that_copies_the_second_is_pointed_out(copy_of):
    def lose(optimizer):
        for state in optimizer["state"].values():
            state["exp_avg"] = state["exp_avg_sq"]

    folder = copy_of("unsharded")
    assert not any("copy of exp_avg_sq" in note for note in open_foreign(folder).notes)
    edit(folder / "optim.pt", lose)
    assert any("copy of exp_avg_sq" in note for note in open_foreign(folder).notes)


@pytest.mark.parametrize("format", FORMATS)
def test_formats_load_over_http_with_no_credentials_shown(golden, format):
    with serving(golden) as (url, _):
        source = open_foreign(f"{url}/{FORMATS[format]}?signature=SECRET")
        shards = rows_of(source, 0, 1)
        source.load(shards)
    local = open_foreign(golden / FORMATS[format])
    assert_same_bits({name: shard.local for name, shard in shards.items()}, tensors_of(local))
    assert source.description == local.description
    assert "SECRET" not in source.location


def test_ranks_share_the_reading_and_the_checksums(tmp_path, monkeypatch):
    names = ["wte", *(f"blocks.{index}.ff_out" for index in range(63))]
    weights = {f"transformer.{name}.weight": torch.randn(256, 256) for name in names}
    torch.save(weights, tmp_path / "model.pt")
    size, read, real = (tmp_path / "model.pt").stat().st_size, [], remote.read_range

    def counting(location, start, length):
        read[-1] += length
        return real(location, start, length)

    monkeypatch.setattr(remote, "read_range", counting)
    for rank in range(8):
        read.append(0)
        source = open_foreign(tmp_path)
        source.load(rows_of(source, rank, 8))
    assert max(read) < 0.4 * size
    assert 1.9 * size < sum(read) < 2.1 * size  # Once for the rows, and once for the checksums.


def rename(folder, new_name):
    """Rename the parameters of an unsharded checkpoint, dropping those that get None."""

    def renamed(mapping):
        items = [(new_name(name), value) for name, value in mapping.items()]
        mapping.clear()
        mapping.update((name, value) for name, value in items if name)

    edit(folder / "model.pt", renamed)
    edit(folder / "optim.pt", lambda optimizer: renamed(optimizer["state"]))


@pytest.mark.parametrize(
    "new_name",
    [
        lambda name: "_fsdp_wrapped_module." + name.replace(".att", "._fsdp_wrapped_module.att"),
        lambda name: "module." + name.replace("blocks.0.", "blocks.0._orig_mod."),
        lambda name: name.replace("blocks.", "block_groups.0."),
        lambda name: name.replace("blocks.0", "block_groups.0.0").replace(
            "blocks.1", "block_groups.1.0"
        ),
    ],
)
def test_old_spellings_of_names(copy_of, expected, new_name):
    rename(folder := copy_of("unsharded"), new_name)
    assert_same_bits(tensors_of(open_foreign(folder)), expected)


def test_an_old_blocks_one_norm_becomes_two(copy_of, expected):
    folder = copy_of("unsharded")
    rename(folder, lambda name: None if "ff_norm" in name else name.replace("attn_norm", "norm"))
    wanted = {name: expected[name.replace("ff_norm", "attn_norm")] for name in expected}
    assert_same_bits(tensors_of(open_foreign(folder)), wanted)


def test_optimizer_state_under_numbers_in_one_group(copy_of, expected):
    def number(optimizer):
        names = sorted(optimizer["state"], reverse=True)
        optimizer["state"] = {n: optimizer["state"][name] for n, name in enumerate(names)}
        group = {"params": list(range(len(names))), "param_names": [f"module.{n}" for n in names]}
        optimizer["param_groups"] = [group]

    edit((folder := copy_of("unsharded")) / "optim.pt", number)
    assert_same_bits(tensors_of(open_foreign(folder)), expected)


@pytest.mark.parametrize(
    ("state", "progress"),
    [
        ({"global_step": 5}, Progress(5, 0, 40, 2560)),
        ({"global_step": 5, "global_data_step": 7, "epoch": None}, Progress(5, 0, 56, 3584)),
        ({"global_step": 5, "global_train_examples_seen": 48}, Progress(5, 0, 48, 2560)),
    ],
)
def test_old_trainer_state_in_other_pt(copy_of, state, progress):
    ((folder := copy_of("unsharded")) / "train.pt").unlink()
    torch.save(state, folder / "other.pt")
    assert open_foreign(folder).description.progress == progress


def test_an_optimizer_that_has_taken_no_step_has_zero_moments(copy_of, expected):
    edit((folder := copy_of("unsharded")) / "optim.pt", lambda state: state["state"].clear())
    source = open_foreign(folder)
    wanted = {n: t if n.startswith("model/") else torch.zeros_like(t) for n, t in expected.items()}
    assert_same_bits(tensors_of(source), wanted)
    assert source.description.parts["optimizer"]["updates"] == 0


def test_adaptive_clipping_averages_are_read(copy_of):
    def add_averages(optimizer):
        for number, (name, state) in enumerate(optimizer["state"].items()):
            averages[name] = number / 4
            state["grad_norm_exp_avg"] = torch.tensor(number / 4)

    averages = {}
    edit((folder := copy_of("unsharded")) / "optim.pt", add_averages)
    assert open_foreign(folder).description.parts["optimizer"]["grad_norm_averages"] == averages


def test_views_parameters_and_other_dtypes(tmp_path):
    buffer = torch.randn(100)
    weights = {
        "transformer.wte.weight": buffer[10:70].view(6, 10).t(),
        "transformer.wpe.weight": torch.nn.Parameter(torch.randn(3, 4).bfloat16()),
        "transformer.ln_f.weight": buffer[1::7],
    }
    torch.save(weights, tmp_path / "model.pt")
    source = open_foreign(tmp_path)
    wanted = {f"model/{name}": tensor.detach().contiguous() for name, tensor in weights.items()}
    assert_same_bits(tensors_of(source), wanted)
    name = "model/transformer.wte.weight"
    assert source.read_rows(name, 3, 5).equal(wanted[name][3:5])
    assert source.description.progress is None and not source.description.parts


@pytest.mark.parametrize("bare_pair", [False, True])
def test_older_olmo_core_metadata(copy_of, expected, bare_pair):
    for index in (folder := copy_of("olmo_core")).glob("*/metadata.json"):
        metadata = json.loads(index.read_text())
        for entry in metadata["tensors"].values():
            entry["flattened_offsets_per_file"] = {
                file: spec["flattened_offsets"][0] if bare_pair else spec["flattened_offsets"]
                for file, spec in entry.pop("shard_spec_per_file").items()
            }
        index.write_text(json.dumps(metadata))
    assert_same_bits(tensors_of(open_foreign(folder)), expected)


def test_olmo_core_shards_that_are_columns(copy_of, expected):
    model, entries, files = copy_of("olmo_core") / "model", {}, [{}, {}]
    for name, tensor in expected.items():
        if name.startswith("model/"):
            name, specs = name.removeprefix("model/"), {}
            for rank, part in enumerate(tensor.split([5, tensor.shape[-1] - 5], dim=-1)):
                files[rank][name] = part.contiguous()
                corner = [0] * (tensor.ndim - 1) + [5 * rank]
                spec = {"local_shape": part.shape, "global_offset": corner}
                specs[f"rank_{rank}.safetensors"] = spec
            entries[name] = {"shape": tensor.shape, "dtype": "F32", "shard_spec_per_file": specs}
    for rank, tensors in enumerate(files):
        save_file(tensors, model / f"rank_{rank}.safetensors")
    (model / "metadata.json").write_text(json.dumps({"tensors": entries}))
    assert_same_bits(tensors_of(open_foreign(model.parent)), expected)


def test_the_later_olmo_core_format_as_that_library_writes_it(golden, expected, tmp_path):
    from olmo_core.distributed.checkpoint import save_state_dict

    old, folder = golden / FORMATS["unsharded"], tmp_path / "step15"
    state = {key: torch.load(old / f"{key}.pt") for key in ("model", "optim")}
    save_state_dict(folder, state)
    writable_copy(golden / FORMATS["olmo_core"] / "train", folder / "train")
    source = open_foreign(folder)
    assert_same_bits(tensors_of(source), expected)
    assert (source.format, source.description.progress) == ("olmo_core", STEP_15)
    assert source.description.parts["optimizer"]["updates"] == 16


def test_local_as_torch_2_0_wrote_it(copy_of, expected):
    def age(content):
        for handle in (handle for module in content["modules"] for handle in module["handles"]):
            infos = handle.pop("flat_param._shard_param_infos")
            held = [index for index, info in enumerate(infos) if info.in_shard]
            handle["flat_param._shard_indices"] = (held[0], held[-1])
            handle["flat_param._shard_param_offsets"] = [tuple(infos[i][3:]) for i in held]

    for file in (folder := copy_of("local")).glob("model/*.pt"):
        edit(file, age)
    assert_same_bits(tensors_of(open_foreign(folder)), expected)


def test_local_with_hybrid_replicas(copy_of, expected):
    folder = copy_of("local")
    for file in folder.glob("train/*.pt"):
        edit(file, lambda state: state.update(world_size=4))
    for file in list(folder.glob("*/rank?.pt")):
        file.with_name(f"rank{int(file.stem[-1]) + 2}.pt").write_bytes(file.read_bytes())
    (folder / "metadata.yaml").write_text("world_size: 4\n")
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("FULL_SHARD", "HYBRID_SHARD"))
    assert_same_bits(tensors_of(open_foreign(folder)), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_the_config_holds_what_olmo_really_trained_with(copy_of, name):
    config = copy_of(name) / "config.yaml"
    trained = open_foreign(config.parent).description
    assert "as_trained" not in trained.parts
    stated = yaml.safe_load(config.read_text())
    stated |= {"fused_loss": True, "softmax_auxiliary_loss": False}
    stated |= {"auxiliary_loss_multiplier": 1e-5}
    stated["optimizer"] |= {"betas": [0.5, 0.6], "eps": 0.25}
    config.write_text(yaml.safe_dump(stated))
    found = open_foreign(config.parent).description
    assert found.config == trained.config | {"fused_loss": True}
    assert {key: values["stated"] for key, values in found.parts["as_trained"].items()} == {
        "softmax_auxiliary_loss": False,
        "auxiliary_loss_multiplier": 1e-5,
        "optimizer.betas": [0.5, 0.6],
        "optimizer.eps": 0.25,
    }


def test_settings_of_other_olmo_versions_are_named_and_passed_over(copy_of):
    config = copy_of("local") / "config.yaml"
    config.write_text(config.read_text().replace("\nmodel:\n", "\nold: 1\nmodel:\n  older: 2\n"))
    assert any("'old', 'model.older'" in note for note in open_foreign(config.parent).notes)


def test_the_latest_is_the_highest_step_and_sharded_wins_a_tie(golden, tmp_path):
    assert latest_foreign(tmp_path) is None and open_foreign(tmp_path) is None
    assert latest_foreign(tmp_path / "absent") is None
    (tmp_path / "step100").mkdir()  # One of ours.
    (tmp_path / "step100" / "manifest.json").touch()
    (tmp_path / "step200-tmp").symlink_to(golden / FORMATS["local"])
    for name in ("step9", "step10-unsharded", "step10"):
        format = "unsharded" if "-" in name else "local"
        (tmp_path / name).symlink_to(golden / FORMATS[format])
        assert latest_foreign(tmp_path) == open_foreign(tmp_path).location == str(tmp_path / name)
    assert open_foreign(f"file://{tmp_path}").format == "local"


def test_in_a_bucket_an_unfinished_upload_is_passed_over(golden, expected, s3):
    run, folder = s3.url(), golden / FORMATS["olmo_core"]
    assert open_foreign(run) is None
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        for step in ("step15",) if file.name == "config.yaml" else ("step15", "step16"):
            remote.upload(file, remote.join(run, step, str(file.relative_to(folder))))
    source = open_foreign(run)
    assert source.location == f"{run}/step15"
    assert_same_bits(tensors_of(source), expected)


def test_what_a_load_leaves_out_or_rounds_is_named(copy_of):
    folder, name = copy_of("unsharded"), "transformer.wte.weight"
    assert not [note for note in open_foreign(folder).notes if "not loaded" in note]
    edit(folder / "optim.pt", lambda saved: saved["state"][name].update(max_exp_avg_sq=0.0))
    save_file(
        {key: each.double() for key, each in torch.load(folder / "model.pt").items()},
        folder / "model.safetensors",
    )
    notes = " ".join(open_foreign(folder).notes)
    for words in ("'max_exp_avg_sq', which is not loaded", "rounded", "model.pt is passed over"):
        assert words in notes
