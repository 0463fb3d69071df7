"""Deals features into few mixes, so that any two that can meet do so in one of them."""

import random
from itertools import combinations

_DESIGNS, _CANDIDATES = 30, 10


def pairs_of(names):
    return {frozenset(pair) for pair in combinations(names, 2)}


def cover_all_pairs(names, alternatives, seed):
    """`alternatives` holds groups of names, of each of which a mix may have only one."""
    allowed = pairs_of(names).difference(*map(pairs_of, alternatives))
    partners = {name: {other for other in names if {name, other} in allowed} for name in names}
    choose = random.Random(seed)
    return min((_design(partners, choose) for _ in range(_DESIGNS)), key=len)


def _design(partners, choose):
    """Each mix is the one of some random candidates that has the most pairs not yet covered."""
    names = list(partners)
    unmet = {name: set(partners[name]) for name in names}

    def candidate():
        first = choose.choice([name for name in names if unmet[name]])
        mix, open_names = {first}, [name for name in names if name in partners[first]]
        choose.shuffle(open_names)
        # A feature that would cover nothing new stays out, so the later mixes are cheap.
        while useful := [name for name in open_names if unmet[name] & mix]:
            best = max(useful, key=lambda name: len(unmet[name] & mix))
            mix.add(best)
            open_names = [name for name in open_names if name in partners[best]]
        return mix

    mixes = []
    while any(unmet.values()):
        candidates = [candidate() for _ in range(_CANDIDATES)]
        mix = max(candidates, key=lambda mix: sum(len(unmet[name] & mix) for name in mix))
        mixes.append([name for name in names if name in mix])
        for name in mix:
            unmet[name] -= mix
    return mixes


def settings_by_key(settings, prefix=""):
    """Nested settings, by their dotted keys."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= settings_by_key(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
