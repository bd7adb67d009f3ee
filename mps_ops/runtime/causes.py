"""Names the reasons why ATen does a piece of work that one of our kernels might have done."""

import enum


class Cause(str, enum.Enum):
    """Each is also its own text, which a trace shows."""

    NOT_COMPILED = "outside our graphs"
    NO_RULE = "no kernel of ours"
    CHANGING_SIZE = "its size keeps changing"
    UNSUPPORTED = "past a limit"  # of our kernels or of the tracer
    MEASURED_FASTER = "measured faster"
    UNTUNED = "not tuned yet"  # and ATen may be faster
    SELF_TEST_FAILED = "our kernel failed its self-test"
    INTERNAL_ERROR = "a bug of ours"  # a lowering crashed on arguments that ATen accepts

    __str__ = str.__str__


class Declined(Exception):
    """Leaves a call to ATen. Its text is the reason."""

    def __init__(self, reason: str, cause: Cause = Cause.UNSUPPORTED) -> None:
        super().__init__(reason)
        self.cause = cause
