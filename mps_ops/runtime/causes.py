"""Names the reasons why ATen does a piece of work that one of our kernels might have done."""

import enum


class Cause(enum.Enum):
    NO_RULE = enum.auto()  # the compiler has no lowering for the call
    UNSUPPORTED = enum.auto()  # the call is past a limit of our kernels or of the tracer
    MEASURED_FASTER = enum.auto()
    UNTUNED = enum.auto()  # ATen may be faster, and nothing has been measured
    SELF_TEST_FAILED = enum.auto()
    INTERNAL_ERROR = enum.auto()  # a lowering crashed on arguments that ATen accepts


class Declined(Exception):
    """Leaves a call to ATen. Its text is the reason."""

    def __init__(self, reason: str, cause: Cause = Cause.UNSUPPORTED) -> None:
        super().__init__(reason)
        self.cause = cause
