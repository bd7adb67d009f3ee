"""Preprocesses a Metal source, and parses it as far as its kernels' signatures."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from mps_ops.sim import toolchain
from mps_ops.sim.language import declarations
from mps_ops.sim.language.declarations import Declaration
from mps_ops.sim.language.tokens import MetalError, Tokens, tokenize, unknown_construct

MAX_BUFFERS = 31

POSITION_ATTRIBUTES = frozenset(
    """thread_position_in_grid thread_position_in_threadgroup threadgroup_position_in_grid
    threads_per_grid threads_per_threadgroup dispatch_threads_per_threadgroup
    threadgroups_per_grid""".split()
)
SIMDGROUP_ATTRIBUTES = frozenset(
    """thread_index_in_simdgroup simdgroup_index_in_threadgroup simdgroups_per_threadgroup
    dispatch_simdgroups_per_threadgroup threads_per_simdgroup thread_execution_width""".split()
)
THREAD_ATTRIBUTES = POSITION_ATTRIBUTES | SIMDGROUP_ATTRIBUTES | {"thread_index_in_threadgroup"}
_OTHER_ATTRIBUTES = frozenset(
    """kernel buffer threadgroup host_name function_constant max_total_threads_per_threadgroup
    maybe_unused nodiscard fallthrough always_inline""".split()
)


class Parameter(NamedTuple):
    name: str
    span: range
    attribute: str | None  # the built-in that it takes, such as thread_position_in_grid
    slot: int | None  # its index, if it is a buffer
    writable: bool = False
    in_constant_space: bool = False
    optional: bool = False


@dataclass(frozen=True)
class KernelFunction:
    name: str  # what the host asks for
    definition: Declaration
    instantiation: Declaration | None  # the explicit instantiation, if it is a template
    callee: range  # its name in C++, with any template arguments
    parameters: list[Parameter]


class Program:
    def __init__(self, source: str, metal_version: int) -> None:
        self.metal_version = metal_version
        try:
            preprocessed = toolchain.preprocess_metal(source, metal_version)
        except toolchain.CompilerError as error:
            raise MetalError(str(error)) from None
        self.tokens = Tokens(tokenize(preprocessed))
        self.top_level = declarations.parse(self.tokens, range(len(self.tokens)))
        self.declarations = list(declarations.walk(self.top_level))

    @property
    def stand_in_includes(self) -> str:
        """Returns an #include for our version of each header that the source included."""
        note = "#pragma msl include "
        headers = (text.removeprefix(note) for text in self.tokens.texts if text.startswith(note))
        return "".join(f"#include <{name}>\n" for name in dict.fromkeys(["language.h", *headers]))

    def attributes(self, span: range) -> dict[str, range]:
        """Returns the attributes directly within the span, each with the span of its arguments."""
        found = {}
        for index in filter(self.tokens.opens_attributes, self.tokens.outermost(span)):
            for item in self.tokens.split_at_commas(self.tokens.inside(index + 1)):
                has_arguments = self.tokens.text(item[-1]) == ")"
                opening = self.tokens.partner[item[-1]] if has_arguments else item.stop
                name = self.tokens.texts[opening - 1]
                if name not in THREAD_ATTRIBUTES and name not in _OTHER_ATTRIBUTES:
                    raise unknown_construct(self.tokens[index], f"the attribute [[{name}]]")
                found[name] = self.tokens.inside(opening) if has_arguments else range(0)
        return found

    def is_kernel(self, declaration: Declaration) -> bool:
        if declaration.kind not in ("function", "other"):
            return False
        head = range(declaration.start, declaration.head.stop)
        outermost = self.tokens.outermost(head)
        keyword = any(
            self.tokens.texts[i] == "kernel" and self.tokens.text(i + 1) != "=" for i in outermost
        )
        return keyword or "kernel" in self.attributes(head)

    @functools.cached_property
    def kernel_declarations(self) -> list[Declaration]:
        return list(filter(self.is_kernel, self.declarations))

    @functools.cached_property
    def kernels(self) -> dict[str, KernelFunction]:
        found: dict[str, KernelFunction] = {}
        definitions: dict[str, Declaration] = {}
        for declaration in self.kernel_declarations:
            callee = self._callee(declaration)
            unqualified = self._unqualified(callee)
            if declaration.body is not None:
                definitions[unqualified] = declaration
            is_instantiation = self.tokens.texts[declaration.start] == "template"
            if not is_instantiation and (declaration.is_template or declaration.body is None):
                continue
            if unqualified not in definitions:
                raise MetalError.at(self.tokens[callee.start], f"{unqualified} is not a kernel")
            name = self._host_name(declaration) or "::".join([*declaration.scope, unqualified])
            if name in found:
                raise MetalError.at(self.tokens[callee.start], f"two kernels are named {name}")
            definition = definitions[unqualified]
            instantiation = declaration if is_instantiation else None
            parameters = self._parameters(definition)
            found[name] = KernelFunction(name, definition, instantiation, callee, parameters)
        return found

    def _callee(self, declaration: Declaration) -> range:
        tokens = self.tokens
        parenthesis = declaration.parameters
        stop = declaration.span.stop - 1 if parenthesis is None else parenthesis
        start = stop - 1
        if tokens.texts[start] in (">", ">>"):
            candidates = tokens.outermost(range(declaration.start, stop))
            opening = (i for i in candidates if tokens.texts[i] == "<")
            start = next(i for i in opening if tokens.after_template_arguments(i) == stop) - 1
        while tokens.text(start - 1) == "::":
            start -= 2
        return range(start, stop)

    def _unqualified(self, callee: range) -> str:
        return "".join(self.tokens.between(callee)).partition("<")[0].rpartition("::")[2]

    def _host_name(self, declaration: Declaration) -> str:
        pieces = self.attributes(declaration.head).get("host_name", range(0))
        return "".join(text[1:-1] for text in self.tokens.between(pieces))

    def _parameters(self, definition: Declaration) -> list[Parameter]:
        tokens = self.tokens
        assert definition.parameters is not None
        spans = tokens.split_at_commas(tokens.inside(definition.parameters))
        all_attributes = [self.attributes(span) for span in spans]
        stated = [self._stated_slot(attributes) for attributes in all_attributes]
        # A buffer that states no index gets the first free one.
        free = (slot for slot in range(MAX_BUFFERS + len(spans)) if slot not in stated)
        parameters: list[Parameter] = []
        for span, attributes, slot in zip(spans, all_attributes, stated, strict=True):
            words = [tokens.texts[i] for i in tokens.outermost(span) if tokens.is_name(i)]
            if builtin := THREAD_ATTRIBUTES.intersection(attributes):
                parameters.append(Parameter(words[-1], span, min(builtin), None))
                continue
            first = tokens[span.start]
            if "threadgroup" in words:
                raise unknown_construct(first, "threadgroup arguments, which torch cannot size")
            slot = next(free) if slot is None else slot
            if slot >= MAX_BUFFERS or slot in (earlier.slot for earlier in parameters):
                message = f"buffer index {slot} is taken, or past {MAX_BUFFERS - 1}"
                raise MetalError.at(first, message)
            constant = "constant" in words
            writable = not constant and "const" not in words
            optional = "function_constant" in attributes
            parameters.append(Parameter(words[-1], span, None, slot, writable, constant, optional))
        return parameters

    def _stated_slot(self, attributes: dict[str, range]) -> int | None:
        if "buffer" not in attributes:
            return None
        text = "".join(self.tokens.between(attributes["buffer"]))
        if not text.isdecimal():
            token = self.tokens[attributes["buffer"].start]
            raise unknown_construct(token, f"a buffer index that is not a plain number: {text}")
        return int(text)
