"""Translates one kernel of a Metal program into C++ for the CPU or for CUDA."""

from collections.abc import Mapping

from mps_ops.sim.language import erasure, rewrites
from mps_ops.sim.language.editor import Editor
from mps_ops.sim.language.program import KernelFunction, Program

TORCH_HEADERS = "<c10/metal>"  # The native executor looks for this name.


def translate(
    program: Program, kernel: KernelFunction, *, for_cuda: bool, constants: Mapping[int, int]
) -> str:
    """Returns the text after a backend's header. `constants` are function constants, by index."""
    editor = Editor(program.tokens)
    # On the CPU, a loop left rolled compiles sooner, and every lane resumes at the same address.
    rewrites.rewrite_syntax(program, editor, constants, unroll=for_cuda)
    erasure.erase_address_spaces(program, editor)
    erasure.merge_colliding_overloads(program, editor)
    rewrites.rewrite_kernel_bodies(program, editor)
    _label_torch_headers(program, editor)
    if for_cuda:
        _move_global_scope(program, editor)
        _copy_bytes_in_words(program, editor)
    entry = f"MSL_ENTRY({rewrites.entry_call(program, editor, kernel)})"
    rewrites.place_entries(program, editor, [(kernel, entry)])
    return program.stand_in_includes + editor.render()


def _label_torch_headers(program: Program, editor: Editor) -> None:
    """Gives c10's headers a file name, which they lose when torch pastes them into the source."""
    for declaration in program.top_level:
        if program.tokens.between(declaration.head) == ["namespace", "c10"]:
            for index in declaration.span:
                editor.files[index] = TORCH_HEADERS


def _move_global_scope(program: Program, editor: Editor) -> None:
    """Points `::` at the program's namespace, since CUDA owns the global float2, exp and so on."""
    tokens = program.tokens
    for index, text in enumerate(tokens.texts):
        if text == "::" and editor.texts[index] and tokens.text(index + 1) in ("metal", "c10"):
            follows_a_namespace = tokens.text(index - 1) == "c10"
            editor.texts[index] = "::" if follows_a_namespace else "::program::"


def _copy_bytes_in_words(program: Program, editor: Editor) -> None:
    """NVRTC copies a struct of 64 bytes or more a byte at a time, whatever its alignment."""
    tokens = program.tokens
    for record in program.declarations:
        if record.kind != "record" or record.body is None or len(record.members) != 1:
            continue
        element, _, bracket, *_ = *tokens.between(record.members[0].span), "", ""
        if element in ("char", "uchar", "uint8_t") and bracket == "[":
            name = tokens.texts[record.body - 1]
            editor.prepend(
                tokens.partner[record.body],
                f"METAL_FUNC {name}& operator=(const {name}& from) "
                "{ msl::copy_in_words(*this, from); return *this; }",
            )
