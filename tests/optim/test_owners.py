"""Muon and users' optimizers: as plain torch on one rank, and the same bits on three."""

import json
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from olmo_resume.config import ModelConfig, OptimizerConfig, config_from_dict
from olmo_resume.config.imports import import_name
from olmo_resume.config.roles import Role
from olmo_resume.config.sections import CustomOptimizerConfig, GroupConfig
from olmo_resume.distributed import owners as owners_module
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.model.roles import roles_of
from olmo_resume.model.transformer import Transformer
from olmo_resume.optim.groups import parameter_groups
from olmo_resume.optim.muon import orthogonalize
from olmo_resume.optim.optimizer import Optimizer
from olmo_resume.optim.per_parameter import PART_NAME
from olmo_resume.trainer.preflight.optimizer_trial import try_custom_optimizer
from tests.ranks import on_ranks

RATE, DECAY, CLIP, STEPS = 0.02, 0.1, 0.5, 5
SHAPES = {"qkv": (40, 13), "wide": (2, 135), "experts": (4, 9, 6), "table": (11, 7), "gain": (17,)}
ROLES = dict.fromkeys(SHAPES, Role("matrix"))
ROLES |= {"qkv": Role("matrix", (24, 8, 8)), "table": Role("embedding"), "gain": Role("vector")}
ABSENT = {"wide": (0, 1, 2), "table": (1,), "experts": (3,)}  # The steps with no gradient.


def custom(name, **args):
    module = "" if "." in name else "tests.optim.forks."
    entry = CustomOptimizerConfig(module + name, args)
    return OptimizerConfig(learning_rate=RATE, weight_decay=DECAY, custom=entry)


MUON = OptimizerConfig("muon", RATE, DECAY)
CONFIGS = {
    "adamw": OptimizerConfig("adamw", RATE, DECAY),
    "muon": MUON,
    "muon, scaled as AdamW": replace(MUON, adjust_lr_fn="match_rms_adamw", nesterov=False),
    "adafactor": custom("torch.optim.Adafactor"),
    "adagrad": custom("torch.optim.Adagrad", initial_accumulator_value=0.1),
    "bf16 state": custom("examples.new_optimizer.NoisyRowNorm", noise=0.0),
    "rotating": custom("Rotating"),
    "random": custom("Dicing"),
    "relative": custom("Relative"),
}
STAGED = "muon", "adagrad", "bf16 state", "relative"


def noise(step):
    generator = torch.Generator().manual_seed(step + 1)
    return {
        name: torch.randn(shape, generator=generator)
        for name, shape in SHAPES.items()
        if step not in ABSENT.get(name, ())
    }


def rows_of(tensors, owners):
    shards = {}
    for name, whole in tensors.items():
        each = -(-len(whole) // owners.size)
        first = min(owners.rank * each, len(whole))
        shards[name] = Shard(whole[first : first + each].clone(), tuple(whole.shape), first)
    return shards


def build(config, world, owners, weights=None):
    shards = rows_of(weights or noise(-1), owners)
    return Optimizer(config, shards, roles=ROLES, frozen={"wide"}, owners=owners, world=world)


def train(optimizer, owners, steps):
    for step in steps:
        gradients = rows_of(noise(step), owners)
        digests = optimizer.step(gradients, dict.fromkeys(gradients, CLIP), RATE / (1 + step))
    return digests


def whole(shards, world):
    pieces = world.gather({name: shard.local for name, shard in shards.items()})
    return {
        name: torch.cat([each[name].reshape(-1) for each in pieces]).view(shard.shape)
        for name, shard in shards.items()
    }


def moved_to_one_rank(optimizer, world, config=None):
    """Through JSON and whole tensors, as by a checkpoint."""
    new = build(config or optimizer.config, world, Owners(), whole(optimizer.parameters, world))
    new.load_state_dict(json.loads(json.dumps(optimizer.state_dict())))
    saved, targets, rooms = whole(optimizer.moments, world), dict(new.moments), []
    for part in optimizer.parts.values():
        packed = part.state_dict()
        rooms.append(new.parts[PART_NAME].make_room(json.loads(json.dumps(packed))))
        saved, targets = saved | whole(packed.tensors, world), targets | rooms[0].tensors
    assert saved.keys() == targets.keys()
    for name, shard in targets.items():
        assert shard.local.dtype == saved[name].dtype
        shard.local.copy_(saved[name])
    for room in rooms:
        new.parts[PART_NAME].load_state_dict(room.finish())
    return new, sorted(saved)


def refusal(config, world):
    try:
        found = try_custom_optimizer(build(config, world, Owners()).custom, world.device)
        return " ".join([*(found.inexact or ()), *(f"Unread: {key}" for key in found.unread)])
    except UserError as error:
        return f"Refused: {error}"


TRIALS = {
    "Clipping": "Refused: .*Clipping couples parameters",
    "Adapting": "Refused: .*Adapting couples parameters",
    "torch.optim.LBFGS": "Refused: .*LBFGS needs a closure",
    "Reducing": "Refused: .*Reducing talks to other ranks",
    "Hoarding": "Refused: The state of Hoarding for .*generator is a Generator",
    "torch.optim.Muon": "Refused: .*only supports 2D",
    "torch.optim.Adamm": "Refused: .*cannot import Adamm from torch.optim",
    "builtins.print": "Refused: .*cannot make",
    "Counting": "optimizer.custom: .*Counting has hidden state",
    "Unscheduled": "Unread: lr$",
    "Renewing": "optimizer.custom: .*Renewing has hidden state",
    "Fitted": "$",
    "FittedAndCounting": "optimizer.custom: .*FittedAndCounting has hidden state",
    "Remembering": "$",
    "WithModes": "$",
    "Averaging": "Refused: .*Averaging keeps other weights for its eval.. mode",
    "AveragingUnused": "$",
    "Unseeded": "optimizer.custom: .*Unseeded gives other bits each time",
    **dict.fromkeys(("Rotating", "Dicing", "torch.optim.Adafactor", "torch.optim.NAdam"), "$"),
}


def state_tensors(optimizer):
    at_owner = [shard for part in optimizer.parts.values() for shard in part.tensors.values()]
    # A count is a tensor too, and torch makes that anew.
    return [shard.local for shard in (*optimizer.moments.values(), *at_owner) if shard.shape]


def after_a_stage(config, world, owners):
    """The weights of one that takes over the state, and of one that loads it under the new rate."""
    first, later = build(config, world, owners), replace(config, learning_rate=2 * RATE)
    train(first, owners, range(2))
    loaded, _ = moved_to_one_rank(first, world, later)
    before = state_tensors(first)
    second = Optimizer(
        later, first.parameters, roles=ROLES, owners=owners, world=world, state=first.state
    )
    was_copied = [t.data_ptr() for t in before] != [t.data_ptr() for t in state_tensors(second)]
    train(second, owners, range(2, STEPS))
    train(loaded, Owners(), range(2, STEPS))
    expected = {name: shard.local for name, shard in loaded.parameters.items()}
    return whole(second.parameters, world), expected, any(world.gather(was_copied))


def experts_under_muon(world, owners):
    """Four experts of two matrices each: as a stack, as a matrix that ranks cut, and apart."""
    found = []
    for shape, split in (((4, 10, 6), (7, 3)), ((40, 6), (7, 3) * 4)):
        weight, gradient = (noise(step)["qkv"][:, :6].reshape(shape) for step in (-1, 0))
        shards, roles = rows_of({"experts": weight}, owners), {"experts": Role("matrix", split)}
        optimizer = Optimizer(MUON, shards, roles=roles, owners=owners)
        optimizer.step(rows_of({"experts": gradient}, owners), {"experts": CLIP}, RATE)
        found.append(whole(shards, world)["experts"].view(40, 6))
    weights, gradients = (
        rows_of(dict(zip("abcdefgh", each.split(split), strict=True)), Owners())
        for each in (weight, gradient)
    )
    Optimizer(MUON, weights).step(gradients, dict.fromkeys(weights, CLIP), RATE)
    return *found, torch.cat([shard.local for shard in weights.values()])


def everything(world):
    owners_module._BYTES_PER_ROUND = 2000  # So that it takes several.
    found, spread, alone = {}, Owners.of(world.mesh()), Owners()
    for label, config in CONFIGS.items():
        one, three = build(config, world, alone), build(config, world, spread)
        train(three, spread, range(2))
        moved, saved = moved_to_one_rank(three, world)
        digests = [train(one, alone, range(STEPS)), train(moved, alone, range(2, STEPS))]
        digests.append(sum(world.gather(train(three, spread, range(2, STEPS)))))
        weights = [{name: s.local for name, s in o.parameters.items()} for o in (one, moved)]
        found[label] = [*weights, whole(three.parameters, world)], digests, saved
    names = list(TRIALS)[world.rank :: world.size]
    trials = {name: refusal(custom(name), world) for name in names}
    trials = {name: text for each in world.gather(trials) for name, text in each.items()}
    stages = {label: after_a_stage(CONFIGS[label], world, spread) for label in STAGED}
    return found, trials, stages, experts_under_muon(world, spread)


@pytest.fixture(scope="module")
def results():
    return on_ranks(3, everything)[0]


@pytest.mark.parametrize("label", CONFIGS)
def test_three_ranks_and_a_move_between_rank_counts_give_the_bits_of_one(results, label):
    (one, *others), digests, saved = results[0][label]
    assert all(torch.equal(other[name], one[name]) for other in others for name in SHAPES)
    assert digests[0].tolist() == digests[1].tolist() == digests[2].tolist()
    assert not [name for name in saved if name.endswith("/wide")]  # It has had no gradient yet.


@pytest.mark.parametrize("label", STAGED)
def test_new_settings_take_over_the_state_uncopied_and_go_on_as_a_resume_would(results, label):
    taken_over, loaded, was_copied = results[2][label]
    assert all(torch.equal(taken_over[name], loaded[name]) for name in SHAPES)
    assert not was_copied


def test_the_state_of_other_shards_is_not_taken_over():
    state = build(MUON, None, Owners(rank=0, size=2)).state
    with pytest.raises(ValueError, match="of other shards"):
        Optimizer(MUON, rows_of(noise(-1), Owners()), roles=ROLES, state=state)


def test_each_expert_is_its_own_matrix_however_the_ranks_cut_it(results):
    stacked, cut, apart = results[3]
    assert torch.equal(stacked, apart) and torch.equal(cut, apart)


def plain_torch(config):
    def cut(name, tensor):
        if config.name != "muon" or name in ("table", "gain", "wide"):
            return [tensor]
        return list(tensor.split([24, 8, 8]) if name == "qkv" else tensor)

    pieces = {n: [nn.Parameter(each.clone()) for each in cut(n, t)] for n, t in noise(-1).items()}
    matrices = {"params": pieces["qkv"] + pieces["wide"] + pieces["experts"], "weight_decay": DECAY}
    spared = {"params": pieces["table"] + pieces["gain"], "weight_decay": 0.0}
    adam = {"betas": config.betas, "eps": config.eps}
    if config.custom:
        kind = import_name(config.custom.name, "")
        optimizers = [kind([matrices, spared], lr=RATE, **config.custom.args)]
    elif config.name == "muon":
        own = {"nesterov": config.nesterov, "adjust_lr_fn": config.adjust_lr_fn}
        optimizers = [torch.optim.Muon([matrices], **own), torch.optim.AdamW([spared], **adam)]
    else:
        optimizers = [torch.optim.AdamW([matrices, spared], **adam)]
    for step in range(STEPS):
        for name, gradient in noise(step).items():
            for piece, part in zip(pieces[name], cut(name, gradient * CLIP), strict=True):
                piece.grad = part
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = RATE / (1 + step)
            optimizer.step()
            optimizer.zero_grad()
    return {name: torch.cat(each).detach().view(SHAPES[name]) for name, each in pieces.items()}


@pytest.mark.parametrize("label", [each for each in CONFIGS if each not in ("random", "rotating")])
def test_one_rank_updates_as_plain_torch_does(results, label):
    expected = plain_torch(CONFIGS[label])
    torch.testing.assert_close(results[0][label][0][0], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", TRIALS)
def test_a_trial_finds_what_would_not_be_exact(results, name):
    assert re.match(TRIALS[name], results[1][name]), results[1][name]


def test_a_large_matrix_is_orthogonalized_as_by_torch_to_the_rounding_of_bf16():
    weight = nn.Parameter(torch.zeros(128, 128))
    weight.grad = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    ours = orthogonalize(weight.grad.bfloat16(), MUON.ns_coefficients, MUON.ns_steps)
    torch.optim.Muon([weight], lr=1.0, momentum=0.0).step()
    assert (ours + weight).norm() < 0.02 * weight.norm()


def test_owners_are_balanced():
    costs = dict(enumerate([16, 16, 4, 4, 43, 43, 43] * 8))
    loads = [0] * 8
    for key, rank in Owners(0, 8).assign(costs).items():
        loads[rank] += costs[key]
    assert max(loads) == min(loads)


def test_muon_takes_the_blocks_matrices_apart_and_leaves_the_rest_to_adamw():
    sizes = {"d_model": 32, "n_heads": 4, "n_kv_heads": 1, "n_layers": 1, "embedding_size": 128}
    config = ModelConfig(**sizes, weight_tying=False)  # `ff_proj` has a row for each token too.
    roles = roles_of(Transformer(config), config)
    group = parameter_groups(roles, MUON, roles)[0]
    assert group.rule == "muon"
    assert {
        name.removeprefix("transformer.blocks.0."): roles[name].split for name in group.names
    } == {
        "att_proj.weight": (32, 8, 8),
        "attn_out.weight": (),
        "ff_proj.weight": (64, 64),
        "ff_out.weight": (),
    }
    layers = nn.Embedding(128, 8), nn.Conv1d(8, 8, 2, bias=False), nn.RMSNorm(8)
    other = nn.Sequential(*layers, nn.Linear(8, 128, bias=False), nn.Linear(128, 128, bias=False))
    kinds = [role.kind for role in roles_of(other, config).values()]
    assert kinds == ["embedding", "kernel", "vector", "matrix", "head"]


def test_a_parameter_has_the_rate_and_decay_of_the_first_group_that_it_matches():
    groups = [
        GroupConfig(["g*"], learning_rate=3 * RATE, weight_decay=0.5),
        GroupConfig(["*a*", "qkv"], optimizer="lionw", learning_rate=0.0),
    ]
    optimizer = build(replace(CONFIGS["adamw"], groups=groups), None, Owners())
    before, gain = noise(-1), nn.Parameter(noise(-1)["gain"])
    train(optimizer, Owners(), [0])
    gain.grad = noise(0)["gain"] * CLIP
    torch.optim.AdamW([gain], 3 * RATE, MUON.betas, MUON.eps, weight_decay=0.5).step()
    after = {name: shard.local for name, shard in optimizer.parameters.items()}
    torch.testing.assert_close(after["gain"], gain.detach(), rtol=0, atol=1e-6)
    assert [n for n in SHAPES if not torch.equal(after[n], before[n])] == ["experts", "gain"]
    assert "exp_avg/qkv" in optimizer.moments and "exp_avg_sq/qkv" not in optimizer.moments


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": [{"params": "tabel"}]}, "'tabel' matches no parameter.*such as table"),
        ({"groups": [{"params": "*"}, {"params": "gain"}]}, "groups.1 has no parameter"),
        ({"groups": [{"params": "gain", "optimizer": "muon"}]}, "gain to Muon, which needs a"),
        ({"name": "muon", "groups": [{"params": "qkv", "split": [1, 2]}]}, "cannot split"),
        ({"groups": [{"params": "qkv", "split": [1, 1]}]}, "split is only for muon"),
        ({"name": "muon", "custom": {"name": "a.B"}}, "exclude each other"),
        ({"custom": {"name": "a.B", "args": {"lr": 1}}}, "Set optimizer.learning_rate instead"),
        ({"name": "muon", "selective_updates": True}, "only for AdamW and LionW"),
    ],
)
def test_settings_that_cannot_act_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        build(config_from_dict({"optimizer": settings}).optimizer, None, Owners())
