"""Any object with `state_dict` and `load_state_dict`, as a part of checkpoints."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from olmo_resume.distributed.digests import Digester, as_hex
from olmo_resume.distributed.packing import SPECS, Packed, Room, pack, unpack
from olmo_resume.distributed.world import World
from olmo_resume.engine.promise import Promise
from olmo_resume.errors import UserError

_ADVICE = (
    "Keep a shard as the DTensor that it came from, not its to_local(), and compute all else from "
    "values that the ranks share. A forward hook sees only its rank's microbatches, and blanks: "
    "count there with add_count, and read step.counts."
)


class UserPart:
    """Each rank saves its own rows of a DTensor. Of all else, rank 0's copy is saved."""

    def __init__(self, holder: Any, name: str, what: str = "") -> None:
        self._what = what or f"{type(holder).__name__}.state_dict()"
        self._holder, self.name = holder, name
        self.version = getattr(holder, "version", 1)
        self.migrate = getattr(holder, "migrate", None)
        self._steps = 0  # That this job has begun.
        self._given: dict[str, str] = {}  # Digests of the state that was last loaded.

    def attach(self, world: World, mesh: DeviceMesh, promise: Promise) -> None:
        self._world = world
        self._mesh = mesh
        self._promise = promise

    def _pack(self, state: Mapping[str, Any]) -> Packed:
        return pack(state, lambda path: f"{self.name}/{path}", self._what, True)

    def outline(self) -> Packed:
        """Of this rank's state as it is now."""
        return self._pack(self._holder.state_dict())

    def check_early(self) -> None:
        """Collective; call it before each step. It tries a save of the state after 0, 1, 2, 4...
        of a job's steps, so that a fault is not left for the first checkpoint to find."""
        if self._steps.bit_count() <= 1:
            self.state_dict()
        self._steps += 1

    def state_dict(self) -> Packed:
        """Collective."""
        world = self._world
        with world.raise_on_all_ranks():
            packed = self._pack(state := self._holder.state_dict())
        specs = packed.get(SPECS, {})
        if world.size > 1 and world.any(bool(packed)):
            self._compare_ranks(state, specs)
        copies = {
            name: replace(shard, primary=world.rank == 0)
            for name, shard in packed.tensors.items()
            if "sharded" not in specs[name]
        }
        return packed.carrying({**packed.tensors, **copies})

    def _compare_ranks(self, state: Mapping[str, Any], specs: Mapping[str, Any]) -> None:
        world, own = self._world, self._digests(state, shards=False)
        first_specs, first = world.broadcast((specs, own))
        if world.any(specs != first_specs):
            raise UserError(
                f"{self._what} has tensors of other names or shapes on different ranks, "
                f"so it cannot be saved. {_ADVICE}"
            )
        differing = [key for key in own | first if own.get(key) != first.get(key)]
        if found := self._unless_clocks(differing):
            self._promise.report(
                f"{self._what} has another {found} on different ranks, and only rank 0's is saved",
                _ADVICE,
            )

    def _unless_clocks(self, keys: Collection[str]) -> str:
        """Collective. The entries that any rank gives, in words, less those that read a clock:
        they change from one call of `state_dict` to the next."""
        if not self._world.any(bool(keys)):
            return ""
        once, again = (self._digests(self._holder.state_dict()) for _ in range(2))
        steady = [key for key in keys if once.get(key) == again.get(key)]
        return " and ".join(
            sorted({repr(key) for each in self._world.gather(steady) for key in each})
        )

    def make_room(self, outline: Mapping[str, Any]) -> Room:
        return unpack(outline, self._world.device, self._mesh)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._given = self._digests(state)
        self._holder.load_state_dict(state)

    def check_loaded(self) -> None:
        """Collective. Whether all that `load_state_dict` was given has arrived."""
        given, self._given = self._given, {}
        now = self._digests(self._holder.state_dict())
        if lost := self._unless_clocks([key for key in given if given[key] != now.get(key)]):
            self._promise.report(
                f"after load_state_dict, {self._what} has another {lost} than was saved",
                "Have load_state_dict put all of it back, and resume again: the checkpoint is "
                "whole. If a callback's state has a new shape, raise its `version` and give it a "
                "`migrate` method.",
            )

    def _digests(self, state: Mapping[str, Any], *, shards: bool = True) -> dict[str, str]:
        """Of this rank's part of each entry, with or without its rows of sharded tensors."""
        found = {}
        for key, value in state.items():
            with suppress(UserError):  # A migration may make anything.
                packed = pack({key: value}, str, self._what, True)
                held = {
                    name: replace(shard, primary=True)
                    for name, shard in packed.tensors.items()
                    if shards or not packed[SPECS][name].get("sharded")
                }
                outline = json.dumps({**packed, SPECS: None}, sort_keys=True)
                found[key] = as_hex(outline, int(Digester(held, self._world.device).local()))
        return found

    def copy_to_host(self) -> Packed:
        """This rank's state as it is now, for `load_copy`."""
        packed = self.outline()
        shards = packed.tensors.items()
        return packed.carrying({k: s.holding(s.local.to("cpu", copy=True)) for k, s in shards})

    def load_copy(self, copy: Packed) -> None:
        room = self.make_room(copy)
        for name, shard in room.tensors.items():
            shard.local.copy_(copy.tensors[name].local)
        self._holder.load_state_dict(room.finish())
