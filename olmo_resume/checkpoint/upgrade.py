"""Turns what earlier releases stored into today's types, at load. Imports no torch."""

from dataclasses import replace

from olmo_resume.checkpoint.source import Description


def description(saved: Description) -> Description:
    if not saved.environment:
        return saved
    environment, drift = {"bits": 1, "kernels": []} | saved.environment, []
    # Nothing else has ever turned `portable` into `fixed`.
    if (saved.config.get("determinism"), environment.get("determinism")) == ("portable", "fixed"):
        drift.append("its hybrid sums had no fixed order, and now have one")
    return replace(saved, environment=environment, drift=tuple(drift))
