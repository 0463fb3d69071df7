"""Any object with `state_dict` and `load_state_dict`, as a part of checkpoints."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from olmo_resume.distributed.digests import Digester
from olmo_resume.distributed.packing import SPECS, Packed, Room, pack, unpack
from olmo_resume.distributed.world import World
from olmo_resume.errors import UserError

log = logging.getLogger(__name__)

_ADVICE = (
    "Keep a shard as the DTensor that it came from, not its to_local(), and compute all else from "
    "values that the ranks share."
)


class UserPart:
    """Each rank saves its own rows of a DTensor. Of all else, rank 0's copy is saved."""

    def __init__(self, holder: Any, name: str, what: str = "") -> None:
        self._what = what or f"{type(holder).__name__}.state_dict()"
        self._holder, self.name, self._has_warned = holder, name, False
        self.version, self.migrate = getattr(holder, "version", 1), getattr(holder, "migrate", None)

    def attach(self, world: World, mesh: DeviceMesh) -> None:
        self._world, self._mesh = world, mesh

    def _pack(self) -> Packed:
        state = self._holder.state_dict()
        return pack(state, lambda path: f"{self.name}/{path}", self._what, True)

    def check(self) -> None:
        """Raise if its state holds what cannot be saved."""
        self._pack()

    def state_dict(self) -> Packed:
        """Collective."""
        world = self._world
        with world.together():
            packed = self._pack()
        specs = packed.get(SPECS, {})
        plain = {name: s for name, s in packed.tensors.items() if "sharded" not in specs[name]}
        if world.size > 1 and world.any(bool(specs)):
            self._compare(specs, int(Digester(plain, world.device).local()))
        copies = {name: replace(shard, primary=world.rank == 0) for name, shard in plain.items()}
        return packed.carrying({**packed.tensors, **copies})

    def _compare(self, specs: Mapping[str, Any], digest: int) -> None:
        world = self._world
        first_specs, first_digest = world.broadcast((specs, digest))
        if world.any(specs != first_specs):
            raise UserError(
                f"{self._what} has tensors of other names or shapes on different ranks, "
                f"so it cannot be saved. {_ADVICE}"
            )
        if world.any(digest != first_digest) and world.rank == 0 and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s has a tensor that differs between ranks. Only rank 0's is saved, "
                "so a resume will not be exact. %s",
                *(self._what, _ADVICE),
            )

    def make_room(self, outline: Mapping[str, Any]) -> Room:
        return unpack(outline, self._world.device, self._mesh)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check that it all arrives. A state may rightly hold a clock, so this only warns."""
        saved = self._digests(state)
        self._holder.load_state_dict(state)
        now = self._digests(self._holder.state_dict())
        if (lost := [key for key in saved if saved[key] != now.get(key)]) and not self._world.rank:
            log.warning(
                "After load_state_dict, %s has another %s than was saved. If later steps depend "
                "on that, this resume is not exact: have load_state_dict put all of it back.",
                *(self._what, " and ".join(map(repr, lost))),
            )

    def _digests(self, state: Mapping[str, Any]) -> dict[str, object]:
        """Of this rank's part of each entry."""
        found: dict[str, object] = {}
        for key, value in state.items():
            with suppress(UserError):  # A migration may make anything.
                packed = pack({key: value}, str, self._what, True)
                outline = json.dumps({**packed, SPECS: None}, sort_keys=True)
                found[key] = outline, int(Digester(packed.tensors, self._world.device).local())
        return found

    def copy_to_host(self) -> Packed:
        """This rank's state as it is now, for `load_copy`."""
        packed = self._pack()
        shards = packed.tensors.items()
        return packed.carrying({k: s.holding(s.local.to("cpu", copy=True)) for k, s in shards})

    def load_copy(self, copy: Packed) -> None:
        room = self.make_room(copy)
        for name, shard in room.tensors.items():
            shard.local.copy_(copy.tensors[name].local)
        self._holder.load_state_dict(room.finish())
