"""Forces a config. Each forced config has an id, which is part of the plan cache's key."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mps_ops import _C
from mps_ops.registry.family import Config

_configs_by_id: list[Config | None] = [None]
_open_ids: list[int] = [0]  # the last one counts
_lock = threading.Lock()


@contextmanager
def override(config: Config) -> Iterator[None]:
    """Forces one of `candidates()` on every call that can use it, in all threads and backward."""
    if not isinstance(config, Config):
        raise TypeError(f"override takes a config from registry.candidates(), not {config!r}")
    override_id = override_id_of(config)
    with _lock:
        _open_ids.append(override_id)
        _C.set_override_id(override_id)
    try:
        yield
    finally:
        with _lock:
            # Blocks on different threads may end in any order.
            del _open_ids[-1 - _open_ids[::-1].index(override_id)]
            _C.set_override_id(_open_ids[-1])


def override_id_of(config: Config | None) -> int:
    with _lock:
        if config not in _configs_by_id:
            _configs_by_id.append(config)
        return _configs_by_id.index(config)


def forced_config(override_id: int) -> Config | None:
    return _configs_by_id[override_id]
