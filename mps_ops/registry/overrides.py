"""Forcing a config. Each forced config has a number, its variant, which joins the cache's key."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mps_ops import _C
from mps_ops.registry.configs import Config

_configs_by_variant: list[Config | None] = [None]
_open_variants: list[int] = [0]  # the last one counts
_lock = threading.Lock()


@contextmanager
def override(config: Config) -> Iterator[None]:
    """Forces one of `candidates()` on every product in this process, backward passes included."""
    if not isinstance(config, Config):
        raise TypeError(f"override takes a config from registry.candidates(), not {config!r}")
    variant = variant_of(config)
    with _lock:
        _open_variants.append(variant)
        _C.set_variant(variant)
    try:
        yield
    finally:
        with _lock:
            # Blocks on different threads may end in any order.
            del _open_variants[-1 - _open_variants[::-1].index(variant)]
            _C.set_variant(_open_variants[-1])


def variant_of(config: Config | None) -> int:
    with _lock:
        if config not in _configs_by_variant:
            _configs_by_variant.append(config)
        return _configs_by_variant.index(config)


def forced_config(variant: int) -> Config | None:
    return _configs_by_variant[variant]
