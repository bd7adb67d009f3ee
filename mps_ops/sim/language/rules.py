"""Checks the rules of Metal that need only tokens, and so work without a clang."""

from collections.abc import Iterator

from mps_ops.sim.language import rewrites
from mps_ops.sim.language.declarations import RECORD_KEYWORDS, Declaration
from mps_ops.sim.language.program import Program
from mps_ops.sim.language.tokens import ADDRESS_SPACES, MetalError, Tokens, unknown_construct

_SCALARS = ("bool", "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong")
_REALS = ("half", "bfloat", "float")
_BUILTIN_TYPES = frozenset(
    {name + width for name in _SCALARS + _REALS for width in ("", "2", "3", "4")}
    | {f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
    | {f"simdgroup_{name}8x8" for name in _REALS}
    | {"void", "unsigned", "size_t", "vec", "array", "atomic", "simdgroup_matrix"}
)
# Metal lacks these (specification, sections 1.5.4 and 2.1).
_ABSENT = frozenset(
    {"double", "goto", "new", "virtual", "throw", "try", "catch", "dynamic_cast", "typeid"}
    | {"register", "thread_local", "std"}
)
_RESERVED = frozenset(
    {name + width for name in (*_SCALARS, *_REALS, "double") for width in ("8", "16")}
    | {"double2", "double3", "double4", "vertex", "fragment"}
)
# These names are taken at program scope. PyTorch's own kernels shadow them further in.
_SHADOWABLE = frozenset({"quad", "complex"})
_KEYWORDS = ADDRESS_SPACES | {"kernel", "half", "bfloat"}
_UNKNOWN_PREFIXES = tuple("texture1d texture2d texture3d texturecube quad_shuffle quad_sum".split())
_UNKNOWN_NAMES = frozenset(
    {f"{name}{c}x{r}" for name in ("half", "float") for c in "234" for r in "234"}
    | {"sampler", "imageblock", "ray_data", "object_data", "threadgroup_imageblock", "coherent"}
)
_NOT_VARIABLES = frozenset({"using", "typedef", "static_assert", "template", "enum", "friend"})
_QUALIFIERS = frozenset({"const", "constexpr", "volatile", "static", "inline", "typename"})
_BEFORE_A_TYPE = frozenset("(,;{}<")


def check_tokens(program: Program, *, pedantic: bool) -> None:
    errors = [
        *_forbidden_words(program.tokens),
        *_taken_names(program.tokens, everywhere=pedantic),
        *_program_scope_variables(program),
        *_misplaced_threadgroup_variables(program),
        *_pointers_without_address_space(program),
        *_auto_parameters(program),
        *(_kernel_signatures(program) if pedantic else ()),  # MLX ships kernels that break it
        *_unqualified_methods(program),
    ]
    if errors:
        raise MetalError("\n".join(list(dict.fromkeys(map(str, errors)))[:5]))


def _forbidden_words(tokens: Tokens) -> Iterator[MetalError]:
    for index, text in enumerate(tokens.texts):
        if not tokens.is_name(index):
            continue
        previous, following = tokens.text(index - 1), tokens.text(index + 1)
        is_declared = previous in _BUILTIN_TYPES and following in ("=", ";", ",", ")", "[")
        if text in _ABSENT and (text != "std" or following == "::"):
            yield MetalError.at(tokens[index], f"Metal has no '{text}'")
        elif text == "long" and following == "long":
            yield MetalError.at(tokens[index], "Metal has no 'long long'")
        elif text == "delete" and previous != "=":
            yield MetalError.at(tokens[index], "Metal has no 'delete'")
        elif text == "main" and following == "(":
            yield MetalError.at(tokens[index], "a Metal function cannot be called 'main'")
        elif text in _RESERVED or (text in _KEYWORDS and is_declared):
            yield MetalError.at(tokens[index], f"'{text}' is a reserved name in Metal")
        elif text in _UNKNOWN_NAMES or text.startswith(_UNKNOWN_PREFIXES):
            yield unknown_construct(tokens[index], f"'{text}'")
        elif text.startswith("__metal_"):
            yield unknown_construct(tokens[index], f"Apple's private builtin '{text}'")


def _taken_names(tokens: Tokens, *, everywhere: bool) -> Iterator[MetalError]:
    whole = range(len(tokens))
    for index in whole if everywhere else tokens.outermost(whole):
        name = tokens.texts[index]
        if name in _SHADOWABLE and tokens.text(index - 1) != "::":
            yield MetalError.at(tokens[index], f"'{name}' is a reserved name in Metal")


def _program_scope_variables(program: Program) -> Iterator[MetalError]:
    tokens = program.tokens
    for declaration in program.declarations:
        if declaration.kind != "other":
            continue
        outermost = tokens.outermost(range(declaration.start, declaration.span.stop))
        words = {tokens.texts[index] for index in outermost}
        is_variable = not words & (_NOT_VARIABLES | RECORD_KEYWORDS | {"namespace"})
        is_global = not declaration.in_record or "static" in words
        if is_variable and is_global and "constant" not in words:
            message = "a variable at program scope must be in the constant address space"
            yield MetalError.at(tokens[declaration.start], message)


def _misplaced_threadgroup_variables(program: Program) -> Iterator[MetalError]:
    for function in program.declarations:
        if function.kind == "function" and not program.is_kernel(function):
            for statement, _ in rewrites.threadgroup_variables(program.tokens, function):
                message = "a threadgroup variable belongs in the body of a kernel"
                yield MetalError.at(program.tokens[statement.start], message)


def _pointers_without_address_space(program: Program) -> Iterator[MetalError]:
    """Checks section 4 of the specification. Clang would take a bare pointer for a thread one."""
    tokens = program.tokens
    records = {tokens.text(i + 1) for i, text in enumerate(tokens.texts) if text in RECORD_KEYWORDS}
    for declaration in program.declarations:
        if declaration.kind == "namespace" or declaration.in_record:
            continue
        local = {tokens.text(i + 1) for i in declaration.span if tokens.texts[i] == "typename"}
        types = _BUILTIN_TYPES | records | local
        for index in declaration.span:
            if tokens.texts[index] in types and _is_bare_pointer(tokens, index):
                message = "a pointer or reference must have an address space"
                yield MetalError.at(tokens[index], message)


def _is_bare_pointer(tokens: Tokens, type_name: int) -> bool:
    """Returns whether a declaration or cast has this type and `*` or `&`, but no address space."""
    before = type_name - 1
    while tokens.text(before) in _QUALIFIERS or tokens.text(before) == "unsigned":
        before -= 1
    after = type_name + 1
    if tokens.text(after) == "<":
        after = tokens.after_template_arguments(after) or after
    while tokens.text(after) in _QUALIFIERS:
        after += 1
    if tokens.text(after) not in ("*", "&") or tokens.text(before) not in _BEFORE_A_TYPE:
        return False
    if tokens.text(before) == "<":
        return tokens.text(before - 1).endswith("_cast")
    return tokens.is_name(after + 1) or tokens.text(after + 1) == ")"


def _auto_parameters(program: Program) -> Iterator[MetalError]:
    """Finds auto parameters, a C++20 feature for which clang has no warning."""
    tokens = program.tokens
    for function in program.declarations:
        if function.parameters and "auto" in tokens.between(tokens.inside(function.parameters)):
            message = "an auto parameter needs C++20, which Metal lacks"
            yield MetalError.at(tokens[function.parameters], message)


def _kernel_signatures(program: Program) -> Iterator[MetalError]:
    """Checks the types of kernel arguments, by section 5.2 of the specification."""
    tokens = program.tokens
    unportable = {"size_t", "ptrdiff_t"}
    for record in program.declarations:
        fields = (field for field in record.members if field.kind == "other" and field.in_record)
        if any(tokens.texts[field.start] in unportable for field in fields):
            unportable.add(tokens.text(record.start + 1))
    for kernel in program.kernels.values():
        for parameter in kernel.parameters:
            if unportable.intersection(tokens.between(parameter.span)):
                message = "a kernel argument cannot be or hold size_t or ptrdiff_t"
                yield MetalError.at(tokens[parameter.span.start], message)


def _unqualified_methods(program: Program) -> Iterator[MetalError]:
    if program.metal_version < 410:
        return
    for method in program.declarations:
        if method.in_record and method.kind == "function" and not _names_its_space(program, method):
            message = "from Metal 4.1, a member function must name an address space"
            yield MetalError.at(program.tokens[method.start], message)


def _names_its_space(program: Program, method: Declaration) -> bool:
    assert method.parameters is not None
    tokens = program.tokens
    if {"static", "friend"}.intersection(tokens.between(range(method.start, method.parameters))):
        return True
    qualifiers = tokens.between(range(tokens.after(method.parameters), method.head.stop))
    return bool(ADDRESS_SPACES.intersection(qualifiers))
