"""A dictionary that forgets its oldest entries."""

import threading
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Bounded(dict[Key, Value]):
    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._lock = threading.Lock()

    def put(self, key: Key, value: Value) -> Value:
        with self._lock:
            if len(self) >= self._capacity:
                del self[next(iter(self))]
            self[key] = value
        return value
