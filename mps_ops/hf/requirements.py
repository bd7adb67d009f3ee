"""Refuses a transformers whose caches and masks we do not know."""

import importlib.metadata

OLDEST = (5, 27)
_ADVICE = 'run `pip install "transformers>={}.{},<6"`.'.format(*OLDEST)


def enforce() -> None:
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"mps_ops.hf needs transformers: {_ADVICE}") from None
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) < (6, 0):
        raise ImportError(f"mps_ops.hf does not work with transformers {version}: {_ADVICE}")
