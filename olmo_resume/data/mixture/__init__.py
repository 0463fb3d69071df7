"""Weighted sources of token files, which may be edited at any step.

A `Mixture` says how far each file had been read at the last edit. `MixtureOrder` computes any later
batch from that alone, and `edits.edited` makes the next `Mixture` from the last.
"""
