"""The real catalog and deciding functions, against a model of a run that knows the truth.

The model gives each state a `trail`: for every step, what it was trained under. One state leads to
another if its trail is a prefix of the other's. It also keeps its own account of what the user and
the rollbacks gave up, and of which disks have heard of that. It never asks the tree.
"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import pytest

from olmo_resume.checkpoint.catalog import Catalog, Entry, Listing
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.config import TrainConfig
from olmo_resume.errors import CheckpointError, StorageError
from olmo_resume.resume.decide import (
    Origin,
    Situation,
    after_rollback,
    choose,
    decide,
    still_holds,
)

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
        situation = Situation(next(self.clock), "another")
        wanted, last_choice = self.wanted(seen)
        newest = max(wanted, key=lambda state: state.step, default=None)
        one_line = all(state.leads_to(newest) for state in wanted)
        try:
            choice = choose(catalog, config, situation)
        except StorageError:
            assert outage and not wanted
            return self.tally.update(["nothing in reach"])
        except CheckpointError:
            assert not one_line, "refused, though there is only one history"
            return self.tally.update(["two ways"])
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
            plan = decide(catalog, config, situation, origin)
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
            state = state._replace(choice=situation.time_ns, named=saved.trail)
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
