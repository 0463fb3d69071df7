"""How the data of two indexes differs, in words."""

from typing import NamedTuple

from olmo_resume.data.identity import cut_differences, differences, file_change, shortened
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.listing import keys_after, keys_of, sources_of
from olmo_resume.data.mixture.state import Source


class DataChanges(NamedTuple):
    files: list[str]  # These need `data.on_change: continue`.
    weights: list[str]
    names: dict[str, str]  # The new name of each source that has one.

    @property
    def in_words(self) -> list[str]:
        renamed = (f"the source {old} is now {new}" for old, new in self.names.items())
        return [*self.files, *self.weights, *renamed]


def changes_between(old: DataIndex, new: DataIndex) -> DataChanges:
    if old.custom or new.custom or not (old.sources or new.sources):
        return DataChanges(differences(old, new), [], {})
    before = sources_of(old)
    now = sources_of(new)
    became = _successors(before, now)
    files = cut_differences(old, new)
    files += [f"{_name(source)} was removed" for source in before if source not in became]
    successors = set(became.values())
    files += [f"{_name(source)} was added" for source in now if source not in successors]
    files += shortened(_file_changes(old, new, {a.name: b.name for a, b in became.items()}))
    totals = [sum(source.exact_weight for source in sources) for sources in (before, now)]
    weights = []
    for was, source in became.items():
        shares = was.exact_weight / totals[0], source.exact_weight / totals[1]
        if shares[0] != shares[1]:
            had, has = (f"{float(100 * share):.4g}%" for share in shares)
            weights.append(f"{_name(source)} had {had} of the weight and has {has}")
        if was.max_passes != source.max_passes:
            limits = (f"{s.max_passes:g}" if s.max_passes else "none" for s in (was, source))
            weights.append(f"{_name(source)} had max_passes {' and has '.join(limits)}")
    names = {a.name: b.name for a, b in became.items() if a.name and b.name and a.name != b.name}
    return DataChanges(files, weights, names)


def _name(source: Source) -> str:
    return "data.paths" if source.name is None else f"the source {source.name}"


def _successors(before: tuple[Source, ...], now: tuple[Source, ...]) -> dict[Source, Source]:
    """What each source has become: the one with its files, else its name, else some files."""
    became: dict[Source, Source] = {}
    left = {place: source for place, source in enumerate(now) if source.name is not None}
    for marks_of in (lambda s: [s.files], lambda s: [s.name], lambda s: s.files):
        places = {mark: place for place, source in left.items() for mark in marks_of(source)}
        for old in (source for source in before if source.name and source not in became):
            alike = [places[mark] for mark in marks_of(old) if places.get(mark) in left]
            if alike:
                became[old] = left.pop(min(alike))
    return became


def _file_changes(old: DataIndex, new: DataIndex, names: dict[str | None, str | None]) -> list[str]:
    before = dict(zip(keys := keys_of(old), old.files, strict=True))
    now = dict(zip(keys_after(old, keys, new), new.files, strict=True))
    found = [f"{file['path']} was removed" for key, file in before.items() if key not in now]
    for key, file in now.items():
        source = file.get("source", "data.paths")
        if (was := before.get(key)) is None:
            found.append(f"{file['path']} was added to {source}")
        elif change := file_change(was, file):
            found.append(change)
        elif "source" in was and names.get(was["source"]) != source:
            found.append(f"{file['path']} moved from {was['source']} to {source}")
    return found
