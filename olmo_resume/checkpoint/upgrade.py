"""Turns what earlier releases stored into today's types, at load. Imports no torch.

No other module knows of an earlier release. Nothing here changes a stored file.
"""

import json
import operator
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from olmo_resume.checkpoint.branches import Branch, Tree, run_tag
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.source import Description, Source, TensorSpec
from olmo_resume.config.keys import is_under, value_at
from olmo_resume.config.secrets import without_secrets
from olmo_resume.config.sections import DataConfig, Stage
from olmo_resume.config.stages import SOURCES, path_of
from olmo_resume.data.corpus import list_entries
from olmo_resume.data.identity import fingerprint
from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.mixture.listing import sizes_of
from olmo_resume.optim.regrouping import places
from olmo_resume.storage.files import is_url

# Checkpoints


def checkpoint(source: Source) -> None:
    """Bring one of ours up to date, sharded or not, as soon as it is opened."""
    saved = source.description
    if not saved.environment:
        return
    environment = {"bits": 1, "kernels": []} | saved.environment  # 0.1.0 recorded neither.
    # 0.2.0 stored the secrets in arguments, which an export or an event would pass on.
    if callbacks := environment.get("training_callbacks"):
        environment["training_callbacks"] = without_secrets({"callbacks": callbacks})["callbacks"]
    config = without_secrets(saved.config)
    parts = saved.parts
    if (callbacks := config.get("callbacks")) and "callbacks" not in parts:
        config["callbacks"] = [{"state_from": None} | each for each in callbacks]
        parts = parts | {"callbacks": _roster(callbacks)}
    if probe := parts.get("probe"):  # Up to 0.2.0 it never ran the compiled model.
        parts = parts | {"probe": {"compiled": False} | probe}
    source.description = replace(saved, config=config, environment=environment, parts=parts)
    # Only the hybrid sharding of a run that 0.1.0 began has ever turned `portable` into `fixed`.
    if (saved.config.get("determinism"), environment.get("determinism")) == ("portable", "fixed"):
        source.drift += ("its hybrid sums had no fixed order, and now have one",)


def _roster(callbacks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """0.2.0 saved no list of its callbacks, but named their parts by the config's order."""
    roster, seen = {}, Counter[str]()
    for each in callbacks:
        seen[name := each["name"]] += 1
        suffix = f" #{seen[name]}" if seen[name] > 1 else ""
        roster[f"callback {name}{suffix}"] = {"name": name, "args": each.get("args")}
    return roster


def stages(source: Source, declared: Sequence[Stage]) -> None:
    """Up to 0.2.0, a stage that named a source with a dot was stored as setting all the sources.

    Which of their keys it did set is taken from the config's stage at the same point.
    """
    keys_at = {stage.at: list(stage.set) for stage in declared}

    def by_key(values: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        if not (sources := values.get("data.sources")) or not any("." in name for name in sources):
            return dict(values)
        own = [key for key in keys if is_under(path_of(key), SOURCES) and key != "data.sources"]
        whole = {key: value_at(sources, path_of(key)[2:]) for key in own}
        return whole | {
            key: value for key, value in values.items() if key != "data.sources" or not own
        }

    def each_by_key(stored: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [{**s, "set": by_key(s["set"], keys_at.get(s["at"], ()))} for s in stored]

    config = dict(source.description.config)
    parts = dict(source.description.parts)
    if config.get("stages"):
        config["stages"] = each_by_key(config["stages"])
    if part := parts.get("stages"):
        past = each_by_key(part["past"])
        keys = [key for stage in past for key in stage["set"]]
        if past != part["past"]:
            parts["stages"] = part | {"past": past, "replaced": _replaced(part["replaced"], keys)}
    source.description = replace(source.description, config=config, parts=parts)


def _replaced(stored: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    whole = {"data": {"sources": stored.get("data.sources")}}
    return {key: stored.get(key, value_at(whole, path_of(key))) for key in keys}


def group_members(source: Source, optimizers: Sequence[Mapping[str, Any]]) -> None:
    """An `ExactRun`'s groups were saved without their members, up to 0.2.0. Tell these by what
    was saved, and else by the order. `optimizers` are the program's, from `settings_of`."""
    parts = dict(source.description.parts)
    names = ["stock_optimizer", *(f"stock_optimizer #{n}" for n in range(2, len(optimizers) + 1))]
    if not all(name in parts for name in names):  # Another number of them, which is refused.
        return
    now, saved = json.loads(json.dumps(optimizers)), []
    for name in names:
        stateful = parts[name].get("state") or parts.get(name.replace("stock_", "owned_"), {})
        saved.append(parts[name] | {"stateful": {each for each in stateful if stateful[each]}})
    if "members" in saved[0]:
        return

    def has_its_state(new: Any, old: Any) -> bool:
        return not old["stateful"].isdisjoint(chain(*new["members"]))

    def has_its_settings(new: Any, old: Any, *ignored: str) -> bool:
        groups = [sorted(_lasting(g, ignored) for g in each["groups"]) for each in (new, old)]
        return new["kind"] == old["kind"] and groups[0] == groups[1]

    order = places(
        now,
        saved,
        has_its_state,
        has_its_settings,
        lambda new, old: has_its_settings(new, old, "lr"),
        lambda new, old: new["kind"] == old["kind"],
    )
    for new, place in zip(now, order, strict=True):
        groups = _saved_order(new["groups"], saved[place]["groups"])
        parts[names[place]] = parts[names[place]] | {"members": [new["members"][n] for n in groups]}
    source.description = replace(source.description, parts=parts)


def _lasting(group: Mapping[str, Any], ignored: Collection[str] = ()) -> str:
    """A group's settings as text, with its rate as it was before a scheduler changed it."""
    settings = dict(group) | {"param_names": sorted(group.get("param_names", ()))}
    settings["lr"] = settings.pop("initial_lr", group.get("lr"))
    return json.dumps({k: v for k, v in settings.items() if k not in ignored}, sort_keys=True)


def _saved_order(now: Sequence[Mapping[str, Any]], saved: Sequence[Mapping[str, Any]]) -> list[int]:
    """Which of today's groups each saved one is. Only signs that fit every group count."""
    if len(now) != len(saved):
        return list(range(len(now)))
    keys = {key for group in (*now, *saved) for key in group} - {"lr", "initial_lr"}
    alike = {key for key in keys if all(each.get(key) == saved[0].get(key) for each in saved)}

    def with_shares(groups: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """A loop that sets the rates itself keeps their proportions, as a rule."""
        rates = [group.get("initial_lr", group.get("lr")) or 0 for group in groups]
        shares = [f"{rate / (max(rates) or 1):.6g}" for rate in rates]
        return [{**group, "initial_lr": share} for group, share in zip(groups, shares, strict=True)]

    for ignored in (alike, alike | {"lr"}, keys - {"param_names"} | {"lr"}, keys):
        old, new = ([_lasting(g, ignored) for g in with_shares(each)] for each in (saved, now))
        if sorted(old) == sorted(new) and len(set(old)) > 1:
            return places(old, new, operator.eq)
    return list(range(len(now)))


def exact_run(
    source: Source,
    *,
    by_owners: Collection[str],
    unsaved: Collection[str],
    trainable: Mapping[str, Any],
) -> None:
    """Bring an `ExactRun`'s checkpoint up to date, which takes knowledge of the user's objects.

    `by_owners` names the parts of the optimizers that the owner method steps, and `unsaved` the
    model's non-persistent buffers. `trainable` is that part's state as the program has set it.
    """
    saved, drift = source.description, list(source.drift)
    parts = dict(saved.parts)
    if "trainable" not in parts:  # 0.1.0 saved it.
        buffers = {f"model/{name}" for name in unsaved}
        source.specs = {name: spec for name, spec in source.specs.items() if name not in buffers}
        if saved.progress and saved.progress.step:
            drift.append(_UNUSED_MOVED)
            drift.append(
                "if the optimizer was built after a first forward pass, it left parameters as "
                "they were, and now trains them"
            )
        parts["trainable"] = trainable
    # 0.2.0 recorded which of those two faults it kept.
    if parts["trainable"].get("zeros_for_unused"):
        drift.append(_UNUSED_MOVED)
    if held := parts["trainable"].get("never_updated"):
        drift.append(
            f"{len(held)} parameter(s), such as {held[0]}, were never updated, and now train"
        )
    for name in by_owners:
        if "state" in parts.get(name, {}):  # 0.1.0 stepped every kind on the shards.
            parts[name] = settings = dict(parts[name])
            prefix = "".join(f"optimizer{number}." for number in re.findall(r"\d+", name))
            parts[name.replace("stock_", "owned_")] = {
                parameter: _owned_state(entries, f"{prefix}{{}}/{parameter}", source.specs)
                for parameter, entries in settings.pop("state").items()
                if entries
            }
            drift.append(f"{settings['kind']} stepped on shards, and now steps whole parameters")
    source.description, source.drift = replace(saved, parts=parts), tuple(drift)


_UNUSED_MOVED = (
    "if a step leaves a parameter unused, decay and momentum moved it, and now it stays as it is"
)


def _owned_state(
    entries: Mapping[str, Any], pattern: str, specs: Mapping[str, TensorSpec]
) -> dict[str, Any]:
    """One parameter's state, as `distributed/packing.py` outlines it. Tensors keep their names."""
    own, tensors = {}, {}
    for key, entry in entries.items():
        if "value" in entry:
            own[key] = entry["value"]
            continue
        name = pattern.replace("{}", key, 1)
        own[key] = {"$tensor": name}
        shape, dtype = list(specs[name].shape), specs[name].dtype
        on_host = entry["on_host"] and entry["shape"] is not None  # A shard follows its parameter.
        tensors[name] = {"shape": shape, "dtype": dtype, "on_host": on_host}
    return {"own": own, "$tensors": tensors}


def unsharded_head(sidecar: str, first_lines: str) -> Head:
    """0.1.0 wrote no head into a sidecar, and an export has none. The file's date stands in."""
    step, run_id = (re.findall(f'"{key}": (.*),', first_lines)[0] for key in ("step", "run_id"))
    return Head(
        save_id="0" * 32,
        run_id=json.loads(run_id),
        step=int(step),
        saved_ns=0 if is_url(sidecar) else os.stat(sidecar).st_mtime_ns,
        ephemeral=False,
        node_local=False,
        ranks=0,
        total_bytes=0,
    )


def head_set_aside(head: Head, set_aside_ns: int) -> Head:
    """A date that stands in may be that of a later copy of the file."""
    if is_placed(head):
        return head
    return replace(head, saved_ns=min(head.saved_ns, set_aside_ns - 1))


def is_placed(head: Head) -> bool:
    """Whether a copy of this save can be told from an abandoned one of the same step.

    With `unsharded_head` it cannot, and 0.1.0 left abandoned uploads in place.
    """
    return bool(head.branch) or not head.unsharded


# Logs


def unlabelled_log(
    events: Sequence[Mapping[str, Any]], branches: Iterable[Branch]
) -> tuple[str, str] | None:
    """The run and the branch of a log, from what lies in its folder. None if it has no start.

    0.1.0 wrote no label. Its log is on the last branch that it recorded, with no parent, there.
    """
    starts = [event for event in events if event["event"] == "start"]
    if not starts:
        return None
    run = run_tag(starts[-1].get("run_id"))
    tree = Tree(branch for branch in branches if branch.parent is None)
    return run, tree.newest_at(run, float("inf"))


# Custom datasets


def drift_of_padding(saved: DataIndex, index: DataIndex) -> list[str]:
    """Up to 0.2.0, what filled up a short item with no mask was trained on."""
    if saved.custom and index.bare_padding and not saved.bare_padding:
        return ["the padding of short items was trained on, and is no target now"]
    return []


# Token files. 0.1.0, like OLMo, took an llm.c or LitGPT header for tokens, and up to 0.2.0 nothing
# beside a Megatron or datatrove file was read. A run keeps the reading that it began with: its
# position may mean nothing in another, and its bits would change.


def kept_readings(saved: Description | None, index: DataIndex) -> frozenset[str]:
    """The samples of the files that a run reads so. Other trainers read every file so."""
    if not (saved and saved.progress):
        return frozenset()
    possible = raw_samples(index) | {file["sample"] for file in index.files if _is_foreign(file)}
    if not saved.data:
        return possible
    earlier = saved.data_index
    alone = (file for file in earlier.files if not ("side_files" in file or "packs" in file))
    return possible.intersection(file["sample"] for file in alone).union(earlier.kept_readings)


def as_first_read(index: DataIndex, data: DataConfig, samples: frozenset[str]) -> DataIndex:
    """The index of `data`, with each file that has one of these samples read as it once was."""
    index = with_headers_as_tokens(index, samples)
    kept = [_is_foreign(file) and file["sample"] in samples for file in index.files]
    if not any(kept):
        return index
    files = [
        _without_side_files(file, names_its_mask=bool(entry.mask_path)) if is_kept else file
        for file, entry, is_kept in zip(index.files, list_entries(data), kept, strict=True)
    ]
    return _with_files(index, files)


def _is_foreign(file: IndexedFile) -> bool:
    return file.get("side_files", {}).get("format") in ("megatron", "datatrove")


def _without_side_files(file: IndexedFile, *, names_its_mask: bool) -> IndexedFile:
    """Packing is newer than this reading, so it goes by the side files all the same."""
    found = file.copy()
    unread = []
    if "mask" in file and not names_its_mask:
        del found["mask"]
        unread.append("mask")
    if "packs" in file and not file["packs"]["packed"]:
        del found["packs"]
        unread.append("packs")
    found["side_files"] = file["side_files"] | {"mask": None, "ends_at_eos": True}
    found["has_targets"] = file["has_targets"] or "mask" in unread
    return found | {"unread": unread}


def raw_samples(index: DataIndex) -> frozenset[str]:
    """The sample of each file with a header, read raw."""
    return frozenset(f["unparsed"]["sample"] for f in index.files if "unparsed" in f)


def with_headers_as_tokens(index: DataIndex, samples: frozenset[str]) -> DataIndex:
    """The index in which each file whose raw reading has one of these samples is read so."""
    if index.packed or not samples & raw_samples(index):  # Packs count from the header's end.
        return index
    files = [
        file | file["unparsed"] if file.get("unparsed", {}).get("sample") in samples else file
        for file in index.files
    ]
    return _with_files(index, files)


def _with_files(index: DataIndex, files: list[IndexedFile]) -> DataIndex:
    length = index.sequence_length * index.chunk_size
    mixed = bool(index.sources)
    digest = fingerprint(length if mixed else index.sequence_length, files, mixed)
    found = replace(index, files=files, fingerprint=digest)
    return replace(found, instances=sum(sizes_of(found)))


def note_on_readings(index: DataIndex, location: str) -> str | None:
    files, found = index.files, []
    if raw := [f["path"] for f in files if "unparsed" in f and not f["offset_bytes"]]:
        found.append(
            f"{location} was trained on the headers of {len(raw):,} file(s), such as {raw[0]}, as "
            "if they were tokens. The run goes on as it began. A new run leaves them out."
        )
    if alone := [file["path"] for file in files if file.get("unread")]:
        found.append(
            f"{location} was trained without the index or the mask that lies beside "
            f"{len(alone):,} file(s), such as {alone[0]}. The run goes on as it began. A new run "
            "reads them."
        )
    return " ".join(found) or None
