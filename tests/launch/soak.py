"""One job under `launch` meets seeded failures, and must end as if it had met none.

The seed fixes the choices, though not what the other ranks are doing when each one lands.
"""

import random
import re
import time
from collections import Counter
from pathlib import Path

from olmo_resume.checkpoint.layout import local_steps
from tests.launch.nodes import SABOTAGED, Nodes, family_of, is_running, sabotaged_lab
from tests.runs import assert_same_run

PLACES = ("stage", "snapshot", "save", "audit", "recovery", "step")
SAVE_INTERVAL, STAGE_STEPS = 5, 12


def usage(pid):
    """The agent's least descriptors, threads and resident MiB over a moment."""
    samples = []
    for _ in range(10):
        counts = [len(list(Path(f"/proc/{pid}/{each}").iterdir())) for each in ("fd", "task")]
        samples.append((*counts, int(Path(f"/proc/{pid}/statm").read_text().split()[1]) >> 8))
        time.sleep(0.03)
    return [min(column) for column in zip(*samples, strict=True)]


class Soak:
    def __init__(self, nodes, seed, last_stage_step):
        self.nodes, self.random, self.last_stage_step = nodes, random.Random(seed), last_stage_step
        self.names, self.tally = ["host", "n1", "n2"], Counter()
        self.furthest = 0

    def fail(self, place):
        nodes = self.nodes
        if place == "stage" and nodes.step() + STAGE_STEPS > self.last_stage_step:
            place = "step"
        victim = self.random.choice(self.names)
        actions = ["kill"] * 4 + ["raise", "freeze"]
        actions += ["kill-node"] * 5 + ["freeze-node"] if victim != "host" else []
        action, is_replaced_at_once = self.random.choice(actions), self.random.random() < 0.5
        is_late = place in ("step", "recovery") and action != "raise"
        delay = f" {self.random.uniform(0, 0.1)}" if is_late else ""
        seen = self.faults_seen()
        planted = nodes.plant(victim, place, action + delay)
        if place == "recovery":  # A node that joins first serves as well.
            other = nodes.plant("host", "step", "kill")
            nodes.until(lambda: not other.exists())
            self.tally["more kills to begin a recovery"] += 1
        nodes.until(lambda: not planted.exists())
        if action == "kill-node":
            nodes.end(victim)
            self.names.remove(victim)
            if is_replaced_at_once:
                self.add_node()
        self.furthest = max(self.furthest, nodes.step())
        nodes.until(lambda: self.faults_seen() > seen and nodes.step() > self.furthest + 1)
        if action == "freeze-node":
            nodes.until(lambda: victim not in self.active())
            nodes.thaw(victim)
        if len(self.names) < 3:
            self.add_node()
        self.tally.update([f"at {place}", action])

    def add_node(self):
        self.names.append(f"n{len(self.nodes.jobs)}")
        self.nodes.start(self.names[-1])

    def active(self):
        """By the last that the events say of each."""
        moves = [e for e in self.nodes.events("recovery") if e["kind"].startswith("node")]
        kinds = {event["node"]: event["kind"] for event in moves}
        return [name for name in self.names if kinds.get(name) != "node lost"]

    def faults_seen(self):
        return sum(event["kind"] != "node joined" for event in self.nodes.events("recovery"))


def soak_one_job(folder, *, failures, seed, hybrid):
    """Return an account of it."""
    stages = [
        {"at": STAGE_STEPS * number, "set": {"optimizer.learning_rate": 3e-3 / (1 + number % 3)}}
        for number in range(1, min(failures, 40) + 1)
    ]
    lab = sabotaged_lab(
        folder,
        model={"n_layers": 1, "attention_dropout": 0.1, "residual_dropout": 0.1},
        max_duration=1_000_000,
        save_interval=SAVE_INTERVAL,
        stages=stages,
        recovery={"interval": 1},
        audit={"interval": 4},
        fsdp={"sharding_strategy": "HYBRID_SHARD" if hybrid else "FULL_SHARD"},
        reduce_group_size=1,
        global_train_batch_size=6,
    )
    began, words = time.monotonic(), ("--nnodes=1:3", "--node-timeout=3", SABOTAGED)
    with Nodes(lab, "run", *words) as nodes:
        soak = Soak(nodes, seed, stages[-1]["at"])
        nodes.start(*soak.names)
        nodes.train_on()
        at_first = usage(nodes.pid("host"))
        for number in range(failures):
            soak.fail(PLACES[number % len(PLACES)])
        nodes.train_on()
        at_last = usage(nodes.pid("host"))
        family = [pid for name in soak.names for pid in family_of(nodes.pid(name))]
        (nodes.run / "STOP").touch()
        assert nodes.end(*soak.names) == [0, 0, 0]
        assert not any(map(is_running, family))
        assert all(last <= first + 16 for first, last in zip(at_first, at_last, strict=True))
    last, recoveries = nodes.step(), nodes.events("recovery")
    lab.train("straight", f"--stop_at={last}", ranks=1, timeout=300 + last)
    assert_same_run(lab / "straight", nodes.run)
    assert list(local_steps(nodes.run)) == list(local_steps(lab / "straight"))
    assert max(event["steps"] for event in recoveries if event["source"] == "memory") <= 2
    sources = Counter(event["source"] for event in recoveries)
    reasons = re.findall(r"goes on from the disk, at step \d+: (.*)", nodes.output())
    assert all("has lost every copy" in reason for reason in reasons), reasons
    kinds = ", ".join(f"{count} {what}" for what, count in sorted(soak.tally.items()))
    return (
        f"{failures} failures: {kinds}.\n"
        f"{sources['memory']} recoveries came from memory, and {sources['disk']} from the disk.\n"
        f"The host's descriptors, threads and MiB went from {at_first} to {at_last}.\n"
        f"All {last} steps, the final weights and the moments equal the uninterrupted run's, "
        f"bit for bit ({time.monotonic() - began:.0f} s)."
    )
