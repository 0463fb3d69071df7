"""The real catalog and planning functions, against models of a run that know the truth.

`Model` follows branches. It gives each state a `trail`: for every step, what it was trained under.
One state leads to another if its trail is a prefix of the other's. It keeps its own account of what
the user and the rollbacks gave up, and of which disks have heard of that. It never asks the tree.

`EditedRun` follows settings, data, stages and overrides, and says what kind each start must be.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import pytest
import yaml

from olmo_resume.checkpoint.catalog import Catalog, Entry, Listing
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.source import Description, Source, TensorSpec
from olmo_resume.config import TrainConfig, config_from_dict, config_to_dict, load_config
from olmo_resume.config.in_force import StageConfig
from olmo_resume.config.passed import Passed
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.changes import changes_between
from olmo_resume.data.mixture.listing import with_weights
from olmo_resume.errors import CheckpointError, ConfigError, DataError, StorageError
from olmo_resume.model.build import build_spec
from olmo_resume.progress import Progress
from olmo_resume.resume import one_shots
from olmo_resume.resume.compare import Candidate, may_edit_data
from olmo_resume.resume.data_change import HashComparison, judge_edit
from olmo_resume.resume.decide import (
    Origin,
    StartContext,
    after_rollback,
    choose,
    decide,
    still_holds,
)
from olmo_resume.resume.plan import CheckpointPlacement, Kind, plan_resume
from olmo_resume.resume.saved import SavedRun
from olmo_resume.resume.stages import stage_of
from olmo_resume.resume.steering import Steering
from tests.runs import BATCH, LENGTH, SETTINGS, merged

SPIKES, ROLLBACK_STEPS = (9, 17, 26), 3
REQUEUE = TrainConfig(save_folder="run", remote_save_folder="remote", try_load_latest_save=True)
NAMING = replace(REQUEUE, try_load_latest_save=False, load_path="named")
SCORING = replace(NAMING, eval_on_load=True, stop_after=0)


class State(NamedTuple):
    trail: tuple = ()
    choice: int = 0  # When the user last named a checkpoint, as far as this state's job knew.
    named: tuple = ()  # That checkpoint's trail.
    changes: tuple = ((0, 1),)  # Each (step, rate).
    rollbacks: tuple = ()  # Each (changes, spike, step returned to).

    @property
    def step(self):
        return len(self.trail)

    @property
    def recipe(self):
        return f"{hash((self.changes, self.rollbacks)) % 2**64:x}"

    def leads_to(self, other):
        return other.trail[: self.step] == self.trail

    def stepped(self):
        acting = tuple(each for each in self.rollbacks if each[2] <= self.step)
        trail, again = (
            (*self.trail, (self.choice, self.changes, acting)),
            self.named[: self.step + 1],
        )
        is_repeat = (
            len(again) == len(trail) and again[:-1] == self.trail and again[-1][1:] == trail[-1][1:]
        )
        return self._replace(trail=again if is_repeat else trail)


@dataclass
class Disk:
    saves: dict = field(default_factory=dict)  # From head to state.
    branches: set = field(default_factory=set)
    # The model's own account, which travels with the branch records.
    choices: dict = field(default_factory=dict)  # From time to the state that was named.
    undone: set = field(default_factory=set)  # Each (state at a spike, step returned to).
    decisions: tuple = ()

    def listing(self):
        entries = [Entry(head.step, head.save_id, head) for head in self.saves]
        return Listing(entries, set(self.branches))


class Model:
    def __init__(self, seed, tally):
        self.random, self.tally, self.clock = random.Random(seed), tally, count(1)
        self.disks, self.remote, self.rate = [Disk(), Disk(), Disk()], Disk(), 1
        self.save([*self.disks, self.remote], State(), "main")

    def save(self, disks, state, branch):
        now = next(self.clock)
        head = Head(f"{now:032x}", "run", state.step, now, False, True, 1, 0, branch)
        for disk in disks:
            disk.saves[head] = state
            if self.random.random() < 0.3:  # Retention, which spares what a rollback needs.
                for old, earlier in list(disk.saves.items()):
                    if earlier.leads_to(state) and 0 < earlier.step < state.step - 8:
                        del disk.saves[old]

    def wanted(self, seen):
        """The saves that nobody gave up, as far as these disks can know."""
        choices = {0: State()} | {at: state for disk in seen for at, state in disk.choices.items()}
        last = max(choices)
        undone = [(s, to) for disk in seen for s, to in disk.undone if s.choice == last]
        return [
            state
            for disk in seen
            for state in disk.saves.values()
            if state.leads_to(choices[last]) or (state.step and state.trail[-1][0] == last)
            if not any(state.step > to and state.leads_to(spiked) for spiked, to in undone)
        ], {"choice": last, "named": choices[last].trail}

    def start(self):
        draw = self.random
        if draw.random() < 0.1:
            self.disks[draw.randrange(3)] = Disk()
        if draw.random() < 0.15:
            self.rate = draw.choice([1, 2, 3])
        nodes, outage = draw.sample(self.disks, draw.choice([1, 1, 2, 3])), draw.random() < 0.35
        seen = nodes if outage else [*nodes, self.remote]
        listings, uploaded = [d.listing() for d in nodes], None if outage else self.remote.listing()
        catalog = Catalog(listings, uploaded, pooled=True, outage="It is down." * outage or None)
        saves = {head: state for disk in seen for head, state in disk.saves.items()}
        config = draw.choices([REQUEUE, NAMING, SCORING], [7, 2, 1])[0] if saves else REQUEUE
        context = StartContext(next(self.clock), "another")
        wanted, last_choice = self.wanted(seen)
        newest = max(wanted, key=lambda state: state.step, default=None)
        one_line = all(state.leads_to(newest) for state in wanted)
        try:
            choice = choose(catalog, config, context)
        except StorageError:
            assert outage and not wanted
            return self.tally.update(["nothing in reach"])
        except CheckpointError:
            assert not one_line, "refused, though there is only one history"
            return self.tally.update(["two histories"])
        head = draw.choice(list(saves)) if choice.by_name else choice.checkpoints[0].head
        saved = saves[head]
        if not choice.by_name:
            assert one_line, "steps that nobody gave up were passed over"
            assert saved.trail == newest.trail, "the start jumped branches, or lost steps"

        state, changed = saved._replace(**last_choice), saved.changes[-1][1] != self.rate
        if changed:
            state = state._replace(changes=(*saved.changes, (saved.step, self.rate)))
        for written in sorted((disk.decisions for disk in seen), key=len):
            known = len(saved.rollbacks)
            ahead = all(c == state.changes and to >= state.step for c, _, to in written[known:])
            adopted = state._replace(rollbacks=written)
            if (
                written[:known] == saved.rollbacks
                and ahead
                and still_holds(catalog, adopted.recipe)
            ):
                state = adopted
        facts = choice.by_name, "inside", saved.recipe, state.recipe, changed
        origin = Origin("step", head.step, "run", head, *facts)
        try:
            plan = decide(catalog, config, context, origin)
        except StorageError:
            assert outage and changed and not choice.by_name
            return self.tally.update(["changed in an outage"])

        steps = 0 if config is SCORING else draw.choice([0, 1, 3, 5, 8])
        if config is SCORING:
            assert plan.writes != "now"
        if plan.writes != "now" and not steps:
            return self.tally.update(["left alone"])
        if any(branch.gives_up_to is None for branch in plan.new):
            assert choice.by_name, "a requeue gave up steps"
            state = state._replace(choice=context.time_ns, named=saved.trail)
            self.tally.update(["went back" if saved in wanted else "revived"])
            seen[0].choices[state.choice] = saved
        elif choice.by_name:
            assert one_line and saved.trail == newest.trail, "the user's choice was not recorded"
        self.spread(seen, plan.new, state)
        tree = seen[0].listing().tree()
        for head, other in saves.items():  # What the start moves to abandoned/, and what it keeps.
            kept = tree.left_by(head, plan.branch) is None
            assert kept if other.leads_to(saved) else not kept or saved.leads_to(other)
        if not outage:  # The next start uploads what an outage held up.
            self.remote.saves |= {h: s for h, s in saves.items() if s.leads_to(state)}
        self.train(nodes, seen, state, plan.branch, steps)

    def spread(self, seen, new, state):
        branches = set(new).union(*(disk.branches for disk in seen))
        choices = {at: named for disk in seen for at, named in disk.choices.items()}
        undone = set().union(*(disk.undone for disk in seen))
        for disk in seen:
            disk.branches, disk.choices, disk.undone = set(branches), dict(choices), set(undone)
            disk.decisions = state.rollbacks

    def train(self, nodes, seen, state, branch, steps):
        for _ in range(steps):
            spike = state.step + 1
            if spike in SPIKES and all(spike != each[1] for each in state.rollbacks):
                floors = [state.changes[-1][0], *(each[2] for each in state.rollbacks)]
                to_step = max(spike - ROLLBACK_STEPS, *floors)
                spiked = state
                decision = state.changes, spike, to_step
                state = state._replace(trail=state.trail[:to_step])
                state = state._replace(rollbacks=(*state.rollbacks, decision))
                places = {"to_step": to_step, "from_step": spiked.step, "recipe": state.recipe}
                new = after_rollback("run", branch, next(self.clock), **places)
                seen[0].undone.add((spiked, to_step))
                self.spread(seen, [new], state)
                branch = new.id
                self.tally.update(["rolled back"])
                continue
            state = state.stepped()
            if self.random.random() < 0.4:  # The job may be killed before the upload.
                self.save(seen if self.random.random() < 0.8 else nodes, state, branch)


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_no_start_jumps_branches_or_abandons_a_step_that_nobody_gave_up(first_seed):
    tally = Counter()
    for seed in range(first_seed, first_seed + 1000):
        model = Model(seed, tally)
        for number in range(10):
            try:
                model.start()
            except AssertionError as error:
                pytest.fail(f"Seed {seed}, start {number}: {error}")
    assert len(tally) == 7 and min(tally.values()) > 20, tally


FILE_RATE, LAST_STEP = 1e-3, 24
ENVIRONMENT = {"determinism": "portable", "threads": 1}


@dataclass(frozen=True)
class Wishes:
    """The user's file and command line."""

    stages: tuple = ((4, 2e-3), (10, 3e-3))  # Each (at, rate).
    override: float | None = None  # Of the rate. No value comes twice.
    clip: float = 1.0
    weight: float = 1.0  # Of one source.
    files: int = 1  # In that source.
    save_interval: int = 5
    skipped_batches: int | None = None  # A one-shot setting.
    width: int = 32
    consents: bool = False  # To other files.
    warm_start: bool = False  # In another folder, from the checkpoint. It stays in the config.

    def load(self, path):
        files = [f"math-{number}" for number in range(self.files)]
        sources = {"web": {"paths": ["web"]}, "math": {"paths": files, "weight": self.weight}}
        changes = {
            "model": {"d_model": self.width},
            "optimizer": {"learning_rate": FILE_RATE},
            "data": {"sources": sources, "on_change": "continue" if self.consents else "refuse"},
            "stages": [{"at": at, "set": {"optimizer.learning_rate": r}} for at, r in self.stages],
            "max_grad_norm": self.clip,
            "max_duration": LAST_STEP,
            "save_interval": self.save_interval,
            "fast_forward_batches": self.skipped_batches,
            "try_load_latest_save": True,
            "reset_trainer_state": self.warm_start,
        }
        path.write_text(yaml.safe_dump(merged(SETTINGS, changes)))
        overrides = [f"--optimizer.learning_rate={self.override}"] if self.override else []
        return StageConfig.first(load_config(path, overrides))


def index_of(config):
    files = [
        {"path": path, "sample": path, "count": 1000 * LENGTH, "source": name}
        for name, source in config.data.sources.items()
        for path in source.paths
    ]
    found = DataIndex(files=files, sequence_length=LENGTH, instances=1000 * len(files))
    return with_weights(found, config.data)


class EditedRun:
    def __init__(self, seed, path, shapes, tally):
        self.random, self.path, self.shapes, self.tally = random.Random(seed), path, shapes, tally
        self.wishes, self.step, self.unused = Wishes(), 0, count(1)
        self.override_at_last_stage = None
        self.train(self.wishes.load(path), Steering(microbatch_size=2))

    def rate(self, wishes):
        """Of the checkpoint's step. Of a stage and an override, the later one holds."""
        past = [rate for at, rate in wishes.stages if at < self.step]
        if past and wishes.override in (None, self.override_at_last_stage):
            return past[-1]
        return wishes.override or FILE_RATE

    def edited(self):
        old, new = self.wishes, next(self.unused)
        (at, rate), later = old.stages[0], max(self.step, old.stages[-1][0] + 1)
        edits = [
            {"override": 1e-4 * new + 1e-5},
            {"override": 1e-4 * new + 2e-5},
            {"override": None},
            {"stages": (*old.stages, (later, 1e-4 * new + 3e-5))},
            {"stages": ((at, rate * 1.5), *old.stages[1:])},
            {"clip": 1.0 + new},
            {"weight": 1.0 + new},
            {"files": old.files + 1, "consents": self.random.random() < 0.5},
            {"save_interval": new},
            {"skipped_batches": new},
            {"width": 64},
            {"warm_start": True},
        ]
        chosen = self.random.sample(edits, self.random.choice([0, 1, 1, 2]))
        return replace(old, **{key: value for edit in chosen for key, value in edit.items()})

    def expected(self, new):
        old = self.wishes
        if new.warm_start and not old.warm_start:  # Neither the past nor the data binds it.
            return Kind.WARM_START if new.width == old.width else "another model"
        if any(
            was != now and was[0] < self.step
            for was, now in zip(old.stages, new.stages, strict=False)
        ):
            return "is past"
        if new.width != old.width:
            return "another model"
        if new.files != old.files and not new.consents:
            return "was added"
        if self.step == LAST_STEP and new.skipped_batches == old.skipped_batches:
            return Kind.DONE
        no_matter = {"override": None, "save_interval": 0, "consents": False}
        is_same = replace(new, **no_matter) == replace(old, **no_matter)
        return Kind.CONTINUE if is_same and self.rate(new) == self.rate(old) else Kind.BRANCH

    def plan(self, wishes):
        saved = self.saved
        own = wishes.warm_start == self.wishes.warm_start
        stage, refusal = stage_of(saved, wishes.load(self.path), own=own)
        if not own:
            stage = stage.after(Passed(), stage.as_trained)
        elif refusal:
            raise ConfigError(refusal)
        index = index_of(stage.config)
        data = judge_edit(
            saved.index,
            changes_between(saved.index, index),
            HashComparison(),
            can_edit=True,
            may_edit=may_edit_data(saved, stage.config, own=own, replaying=None),
        )
        candidate = Candidate(
            saved=saved,
            stage=stage,
            shapes=self.shapes,
            index=index,
            data=data,
            environment=ENVIRONMENT,
            own=own,
        )
        if not own:
            placement = CheckpointPlacement(place="outside", by_name=True)
            return plan_resume(Catalog([]), StartContext(10**9, "another"), candidate, placement)
        listing = Listing([Entry(self.step, saved.head.save_id, saved.head)], set())
        status = {"state": "finished" if self.step == LAST_STEP else "stopped", "step": self.step}
        context = StartContext(10**9, "another", statuses=(status,))
        placement = CheckpointPlacement(place="inside", by_name=False)
        return plan_resume(Catalog([listing]), context, candidate, placement)

    def start(self):
        wishes = self.edited()
        expected = self.expected(wishes)
        self.tally.update([expected])
        if isinstance(expected, str):
            with pytest.raises((ConfigError, DataError), match=expected):
                self.plan(wishes)
            return
        plan = self.plan(wishes)
        assert plan.kind is expected, (self.wishes, wishes, plan.reasons)
        if expected is Kind.WARM_START:
            assert plan.folder.run_id != self.saved.run_id and not plan.folder.continues
            self.step = 0
        assert plan.stage.config.optimizer.learning_rate == self.rate(wishes)
        if expected is Kind.DONE:
            return
        digest = plan.continuation.settings_digest
        is_same_branch = digest == self.saved.settings_digest
        assert is_same_branch == (not plan.reasons)
        assert bool(plan.folder.new) == (expected is Kind.BRANCH)
        assert is_same_branch == (expected is Kind.CONTINUE)
        self.wishes = wishes
        self.train(plan.stage, replace(self.saved.steering, branch=digest))

    def train(self, stage, steering):
        """Take a few steps, and save as the trainer does."""
        for _ in range(min(self.random.choice([1, 2, 3, 5, 8]), LAST_STEP - self.step)):
            if stage.is_over(Progress(self.step)):
                stage = stage.for_step_after(Progress(self.step))
                self.override_at_last_stage = self.wishes.override
            self.step += 1
            assert stage.config.optimizer.learning_rate == self.rate(self.wishes)
        steering.one_shots = one_shots.set_in(stage.config)
        parts = {"steering": steering.state_dict(), "optimizer": {"updates": self.step}}
        description = Description(
            progress=Progress(self.step, position=self.step * BATCH),
            run_id="run",
            config=config_to_dict(stage.config),
            data=index_of(stage.config).to_json(),
            environment=ENVIRONMENT,
            parts=json.loads(json.dumps(parts | stage.saved_parts)),
        )
        head = Head(f"{self.step:032x}", "run", self.step, self.step, False, True, 1, 0, "main")
        self.saved = SavedRun.of(InMemory(description, head, self.shapes))


class InMemory(Source):
    """It has no tensors to read, and a plan needs none."""

    location = format = "memory"

    def __init__(self, description, head, shapes):
        self.description, self.head = description, head
        self.specs = {
            f"{kind}/{name}": TensorSpec(shape, "float32")
            for kind in ("model", "exp_avg", "exp_avg_sq")
            for name, shape in shapes.parameters.items()
        }

    def read_rows(self, name, start, stop):
        raise AssertionError("The plan read a tensor.")


def test_a_start_is_a_branch_just_when_an_edit_reaches_its_steps(tmp_path):
    tally, shapes = Counter(), build_spec(config_from_dict(SETTINGS)).shapes
    for seed in range(16):
        run = EditedRun(seed, tmp_path / "config.yaml", shapes, tally)
        for _ in range(9):
            run.start()
    assert len(tally) == 7 and min(tally.values()) >= 3, tally
