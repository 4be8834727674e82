"""Derives an independent random generator for each purpose from one seed."""

from enum import IntEnum

import numpy as np

from badhmp.errors import InputError


class Purpose(IntEnum):
    SOURCE = 0
    POISONED = 1
    EPOCH = 2
    TRUSTED = 3
    DEFENCE = 4
    NOISE = 5


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1}, got {seed}.")


def create_rng(seed: int, purpose: Purpose, *subkeys: int) -> np.random.RandomState:
    """The legacy generator, whose output NumPy keeps stable across releases."""
    check_seed(seed)
    return np.random.RandomState([seed, purpose, *subkeys])


def get_seed_range(first_seed: int, seed_count: int) -> range:
    if seed_count < 1:
        raise InputError(f"seeds must be at least 1, got {seed_count}.")
    return range(first_seed, first_seed + seed_count)
