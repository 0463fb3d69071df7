"""The process group, sharding, ordered sums, digests and keyed randomness."""
