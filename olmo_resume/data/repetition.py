"""OLMo's instance filter, which finds long stretches of a repeated phrase."""

import numpy as np


def is_repetitive(ids: np.ndarray, min_period: int, max_period: int, max_count: int) -> np.ndarray:
    """For each row: does a phrase of an allowed length come `max_count` times in a row?"""
    found = np.zeros(len(ids), bool)
    for period in range(max(min_period, 1), min(max_period, ids.shape[1] // 3) + 1):
        # A phrase comes n times where (n - 1) * period tokens in a row equal the one a period back.
        needed = (max(max_count, 3) - 1) * period
        if needed + period > ids.shape[1]:
            break
        equal = ids[:, period:] == ids[:, :-period]
        # Double the length of the run that each entry stands for. Ordinary text has no match
        # left after two or three rounds.
        run = 1
        while run < needed and equal.any():
            shift = min(run, needed - run)
            equal = equal[:, shift:] & equal[:, :-shift]
            run += shift
        found |= equal.any(axis=1)
    return found
