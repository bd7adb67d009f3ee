"""Each rule of the strict pass has a planted fault, beside the nearest source that is sound."""

import pytest
import torch
from support import needs_simulator

pytestmark = needs_simulator


def shader(body="", before="", parameters=""):
    """The body is on line 5."""
    return (
        "#include <metal_stdlib>\nusing namespace metal;\n"
        f"{before}\n"
        f"kernel void probe(device float* out, device bfloat* narrow{parameters}) {{\n{body}\n}}"
    )


def twins(faulty, sound, **template):
    """Two shaders that differ in what stands for the @."""
    return [
        shader(**{part: text.replace("@", filling) for part, text in template.items()})
        for filling in (faulty, sound)
    ]


RULES = {
    "a pointer with no space": (
        twins("", "thread", body="float x = 1; @ float* p = &x;"),
        "must have an address space",
    ),
    "a reference with no space": (
        twins("", "thread", before="void set(@ float& x) { x = 1; }"),
        "must have an address space",
    ),
    "a pointer of another space": (
        twins("threadgroup", "device", body="@ float* p = out;"),
        "cannot initialize|address space",
    ),
    "an argument of another space": (
        twins("thread", "device", before="void set(@ float* p) {}", body="set(out);"),
        "no matching function",
    ),
    "a C cast to another space": (
        twins("thread", "device", body="out[0] = *(@ int*)out;"),
        "cannot change the address space",
    ),
    "a reinterpret_cast to another space": (
        twins("threadgroup", "device", body="out[0] = *reinterpret_cast<@ int*>(out);"),
        "not allowed",
    ),
    "a write to constant memory": (
        twins("constant", "device", parameters=", @ float* p", body="p[0] = 1;"),
        "read-only",
    ),
    "a buffer in thread space": (
        twins("thread", "constant", parameters=", @ float* p"),
        "device or constant address space",
    ),
    "a global outside constant space": (
        twins("const", "constant", before="@ float scale = 2;"),
        "must be in the constant address space",
    ),
    "a constant with no value": (
        twins("", "= 2", before="constant float scale @;"),
        "default initialization",
    ),
    "double": (twins("double", "float", body="@ x = 1;"), "no 'double'"),
    "long long": (twins("long long", "long", body="@ x = 1;"), "no 'long long'"),
    "narrowing to bfloat": (
        twins("", "bfloat", body="narrow[0] = @(out[0]);"),
        "no viable overloaded '='",
    ),
    "half meeting bfloat": (
        twins("half", "float", body="out[0] = @(out[0]) * narrow[0];"),
        "deleted operator",
    ),
    "bfloat in simd_sum": (
        twins("", "float", body="out[0] = simd_sum(@(narrow[0]));"),
        "no matching function for call to 'simd_sum'",
    ),
    "long in simd_shuffle": (
        twins("long", "int", body="out[0] = simd_shuffle(@(1), 0);"),
        "no matching function for call to 'simd_shuffle'",
    ),
    "a keyword as a name": (twins("half", "part", body="int @ = 1;"), "reserved name"),
    "a reserved type as a name": (twins("float8", "eight", body="int @ = 1;"), "reserved name"),
    "a taken name": (twins("quad", "four", before="constant int @ = 4;"), "reserved name"),
    "a stage as a name": (twins("fragment", "piece", body="int @ = 1;"), "reserved name"),
    "a vector of eight": (twins("8", "4", body="vec<float, @> v;"), "2, 3 or 4 components"),
    "a signed position": (
        twins("int", "uint", parameters=", @ i [[thread_position_in_grid]]"),
        "must be a uint or ushort",
    ),
    "a vector index": (
        twins("uint2", "uint", parameters=", @ i [[thread_index_in_threadgroup]]"),
        "scalar uint or ushort",
    ),
    "positions of two widths": (
        twins(
            "uint",
            "uint2",
            parameters=", uint2 i [[thread_position_in_grid]], @ n [[threads_per_grid]]",
        ),
        "same number of components",
    ),
    "simdgroup attributes of two types": (
        twins(
            "ushort",
            "uint",
            parameters=", uint i [[thread_index_in_simdgroup]], @ n [[threads_per_simdgroup]]",
        ),
        "all be uint or all be ushort",
    ),
    "a 32nd buffer": (twins("31", "30", parameters=", device int* p [[buffer(@)]]"), "past 30"),
    "one index for two buffers": (
        twins("5", "6", parameters=", device int* p [[buffer(5)]], device int* q [[buffer(@)]]"),
        "is taken",
    ),
    "over 32 KB": (
        twins("4097", "4096", body="threadgroup float a[4096]; threadgroup float b[@];"),
        "32 KB",
    ),
    "over 1024 threads": (
        twins("1025", "1024", before="[[max_total_threads_per_threadgroup(@)]]"),
        "1 to 1024 threads",
    ),
    "a threadgroup array in a helper": (
        twins("threadgroup", "thread", before="void help() { @ float a[4]; }"),
        "belongs in the body of a kernel",
    ),
    "an array of run-time length": (
        twins("int(out[0])", "4", body="float a[@];"),
        "variable length array",
    ),
    "a matrix loaded from thread memory": (
        twins("a", "out", body="float a[64]; simdgroup_float8x8 m; simdgroup_load(m, @);"),
        "no matching function for call to 'simdgroup_load'",
    ),
    "a matrix of another size": (twins("16", "8", body="simdgroup_matrix<float, @> m;"), "8 x 8"),
    "erf": (twins("erf", "tanh", body="out[0] = @(out[0]);"), "undeclared identifier 'erf'"),
    "expm1": (twins("expm1", "exp", body="out[0] = @(out[0]);"), "undeclared identifier 'expm1'"),
    "std": (twins("std", "metal", body="out[0] = @::abs(out[0]);"), "no 'std'"),
    "a C++ header": (twins("cmath", "metal_math", before="#include <@>"), "cmath"),
    "goto": (twins("goto end; end:", "", body="@;"), "no 'goto'"),
    "new": (twins("new int", "", body="@;"), "no 'new'"),
    "exceptions": (twins("throw 1", "", body="@;"), "no 'throw'"),
    "virtual functions": (twins("virtual", "", before="struct S { @ void f(); };"), "no 'virtual'"),
    "a lambda before 3.2": (twins("[] { return 1; }()", "1", body="out[0] = @;"), "Metal 3.2"),
    "C++20": (twins("consteval", "constexpr", before="@ int one() { return 1; }"), "C\\+\\+20"),
    "an auto parameter": (twins("auto", "int", before="int same(@ x) { return x; }"), "C\\+\\+20"),
    "a name that is not ASCII": (twins("\u03c0", "pi", body="float @ = 3;"), "stray"),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_planted_fault_fires(rule):
    (faulty, sound), message = RULES[rule]
    assert "probe" in dir(torch.mps.compile_shader(sound))
    with pytest.raises(SyntaxError, match=message):
        torch.mps.compile_shader(faulty)


def test_an_error_names_its_line():
    with pytest.raises(SyntaxError, match=r"^program_source:5: error"):
        torch.mps.compile_shader(shader("out[0] = missing;"))


def test_newer_features_come_with_newer_chips(simulate, recwarn):
    source = shader("if constexpr (true) { out[0] = [] { return 1; }(); }")
    simulate("M4")
    with pytest.warns(SyntaxWarning, match="needs Metal 4.0"):
        torch.mps.compile_shader(source)
    simulate("M5")
    recwarn.clear()
    torch.mps.compile_shader(source)
    assert not recwarn.list


def test_metal_4_1_wants_a_space_on_methods():
    from mps_ops.sim.language import strict
    from mps_ops.sim.language.program import Program

    faulty, sound = twins("", "thread", before="struct S { int get() @ { return 1; } };")
    strict.check(Program(sound, 410), {})
    with pytest.raises(SyntaxError, match="must name an address space"):
        strict.check(Program(faulty, 410), {})


@pytest.mark.parametrize("argument", ["@", "P"])
def test_only_our_own_kernels_are_refused_a_size_t(argument):
    from mps_ops.sim.language import strict
    from mps_ops.sim.language.program import Program

    parts = {"before": "struct P { @ n; };", "parameters": f", constant {argument}& n"}
    faulty, sound = twins("size_t", "ulong", **parts)
    strict.check(Program(faulty, 310), {})
    strict.check(Program(sound, 310), {}, pedantic=True)
    with pytest.raises(SyntaxError, match="size_t"):
        strict.check(Program(faulty, 310), {}, pedantic=True)


LIMIT = "[[max_total_threads_per_threadgroup(64)]]"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (shader("// caf\u00e9", LIMIT), "program_source:5: error: the source is not ASCII"),
        (shader("", LIMIT.replace("64", "32")), "under a limit of 32 threads"),
        (shader(), "lacks max_total_threads_per_threadgroup"),
        (shader("", f"kernel void other() {{}} {LIMIT}"), "must hold one kernel"),
        (shader("if constexpr (true) {}", LIMIT), "needs Metal 4.0"),
        (shader("", f'#include "common.h"\n{LIMIT}'), "common.h"),
        (shader("", f"constant int n [[function_constant(0)]]; {LIMIT}"), "function constant 0"),
    ],
    ids=[
        "ascii",
        "one simdgroup",
        "thread limit",
        "one kernel",
        "c++17",
        "includes",
        "function constants",
    ],
)
def test_the_launchers_shaders_have_further_rules(source, message):
    from mps_ops import _C

    assert _C.compile_kernel(shader("", LIMIT), "probe")
    with pytest.raises(RuntimeError, match=message):
        _C.compile_kernel(source, "probe")


@pytest.mark.parametrize(
    ("source", "what"),
    [
        (shader(parameters=", texture2d<float> image"), "'texture2d'"),
        (shader("float4x4 m;"), "'float4x4'"),
        (shader(parameters=", uint i [[vertex_id]]"), r"the attribute \[\[vertex_id\]\]"),
        (shader(parameters=", threadgroup float* scratch"), "threadgroup arguments"),
        (shader("__metal_secret();"), "Apple's private builtin"),
    ],
    ids=["texture", "matrix", "attribute", "threadgroup argument", "builtin"],
)
def test_an_unknown_construct_is_called_that(source, what):
    with pytest.raises(SyntaxError, match=f"the simulator does not know {what}"):
        torch.mps.compile_shader(source)


def test_words_in_comments_and_longer_names_are_left_alone():
    body = "/* double goto */ float device_count = 2; out[0] = device_count; // threadgroup"
    out = torch.zeros(1, device="mps")
    torch.mps.compile_shader(shader(body)).probe(out, out.bfloat16())
    assert out.item() == 2
