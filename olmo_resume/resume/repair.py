"""How far a start may trust a run's steps, and what a repair has left for it to do. Pure."""

import re
from dataclasses import dataclass, replace

from olmo_resume.checkpoint.branches import Branch, Tree, run_tag
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.config import TrainConfig, config_from_dict
from olmo_resume.config.dump import plain
from olmo_resume.config.keys import split_key, with_value
from olmo_resume.errors import ConfigError
from olmo_resume.resume.compare import Continuation
from olmo_resume.resume.decide import aside_name
from olmo_resume.resume.plan import ResumePlan

NODES = "node_names"  # In a checkpoint's environment: those that trained since the last audit.
_NAME = re.compile(r".*-spoiled(?:-changed-at([0-9]+))?")
_NAMES_CODE = re.compile(r"callbacks|custom")  # What a checkpoint names is never imported.


@dataclass(frozen=True, kw_only=True)
class Trust:
    audited_step: int  # A repair goes back to it, and no further.
    has_checkpoint: bool = False  # In the run's folders, from that step or before it.
    nodes: frozenset[str] = frozenset()  # Those that trained the later steps.


def trust_at_start(catalog: Catalog, plan: ResumePlan, step: int) -> Trust:
    """Steps that the run's folders have no way back from are taken as they are."""
    if plan.continuation is None or not plan.folder.continues:
        return Trust(audited_step=step)
    saved = plan.continuation.saved
    current = [each for each in catalog.current if each.head]
    if not any(each.head == saved.head for each in current):
        return Trust(audited_step=step)
    repair = _last_repair(catalog.tree, plan.folder.run_id)
    audited = min(max(_audited(each.head, repair) for each in current if each.head), step)
    held = [c.step for c in current if c.step <= step and not (c.in_memory or c.unsharded)]
    if held:
        audited = max(audited, min(held))
    nodes = saved.environment.get(NODES)
    return Trust(
        audited_step=audited,
        has_checkpoint=bool(held),
        nodes=frozenset(map(str, nodes if isinstance(nodes, list) else ())),
    )


def _audited(head: Head, repair: Branch | None) -> int:
    """What a repair has kept was audited, though perhaps only after it was saved."""
    is_kept = repair is not None and head.saved_ns < repair.time_ns
    return head.step if head.audited is None or is_kept else head.audited


def repair_branch(
    tree: Tree,
    *,
    run_id: str,
    parent: str,
    time_ns: int,
    audited_step: int,
    last_change: int,
    recipe: str,
) -> Branch:
    """It gives up all later steps. Its name tells of a change of settings among them."""
    name = f"{aside_name(time_ns, audited_step)}-spoiled"
    if (changed_at := max(last_change, _change_to_repeat(tree, run_id))) > audited_step:
        name += f"-changed-at{changed_at}"
    return Branch(time_ns, audited_step, run_tag(run_id), name, parent, recipe)


def _last_repair(tree: Tree, run_id: str) -> Branch | None:
    """Unless a start that named an earlier checkpoint has overruled it."""
    own = (each for each in reversed(tree.branches) if each.run == run_tag(run_id))
    choice = next((each for each in own if each.gives_up_to is None), None)
    return choice if choice and _NAME.fullmatch(choice.name) else None


def _change_to_repeat(tree: Tree, run_id: str) -> int:
    """Its step, or 0."""
    repair = _last_repair(tree, run_id)
    found = _NAME.fullmatch(repair.name) if repair else None
    return int(found[1] or 0) if found else 0


class ChangeIsAhead(Exception):
    """This start's changes were made at a later step, which a repair has set aside."""

    def __init__(self, step: int, continuation: Continuation) -> None:
        self.step, self._continuation = step, continuation

    def settings_until_then(self, declared: TrainConfig) -> TrainConfig:
        """The config with its changes undone, which stops at that step."""
        continuation, saved = self._continuation, self._continuation.saved
        earlier = {c.key: c.old for c in (*continuation.changes, *continuation.file_changes)}
        earlier |= {key: saved.config.get(key) for key in continuation.pending_one_shots}
        if "stages" in earlier:
            earlier["stages"] = [*saved.past_stages, *earlier["stages"]]
        if any(map(_NAMES_CODE.search, earlier)):
            raise self.refusal()
        settings = plain(declared)
        for key, value in earlier.items():
            settings = with_value(settings, split_key(key, settings), value)
        stop_at = self.step if declared.stop_at is None else min(declared.stop_at, self.step)
        try:
            config = config_from_dict(settings | {"stop_at": stop_at, "try_load_latest_save": True})
        except ConfigError:
            raise self.refusal() from None
        return replace(config, from_environment=declared.from_environment)

    def refusal(self) -> ConfigError:
        continuation = self._continuation
        return ConfigError(
            f"A failed audit has taken the run back to step {continuation.saved.step}, and this "
            f"start's changes belong at step {self.step}: {'; '.join(continuation.reasons)}. "
            f"Resume once with the earlier settings and --stop_at={self.step}, and then with these."
        )


def hold_back_changes(catalog: Catalog, plan: ResumePlan, *, by_name: bool) -> None:
    """Raise `ChangeIsAhead` if the plan would apply changes before their step."""
    continuation = plan.continuation
    if by_name or not (continuation and continuation.branches and plan.folder.continues):
        return
    if (step := _change_to_repeat(catalog.tree, plan.folder.run_id)) > continuation.saved.step:
        raise ChangeIsAhead(step, continuation)
