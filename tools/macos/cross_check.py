"""Checks, off a Mac, that csrc/ will build and load on one. Run: python -m tools.macos.cross_check

Each check then gets a planted fault, and must find it.
"""

import tempfile
from pathlib import Path

from mps_ops.sim.toolchain import CompilerError
from tools.macos import cross_build, frameworks, symbols
from tools.wheels import NEWEST_TORCH, OLDEST_TORCH, macos_wheel

_PLANTED_SOURCE = """
#import <Metal/Metal.h>
@protocol Planted
- (void)plantedSelector;
@end
extern "C" void aoti_torch_planted(const char*);
extern "C" void PlantedFunction();
void use(id<Planted> object) {
  [object plantedSelector];
  aoti_torch_planted("aoti_torch_mps_planted");
  aoti_torch_planted("_ZN5torch3mps7plantedEv");
  PlantedFunction();
}
"""


def _faults_in(objects: list[Path], wheel: Path, sdk: frameworks.Metadata) -> list[str]:
    missing = symbols.symbol_faults(symbols.needs_of(objects), wheel, sdk.symbols)
    return missing + frameworks.selector_faults(objects, wheel, sdk)


def _unnoticed_plants(headers: str, sdk: frameworks.Metadata, folder: Path) -> list[str]:
    source = folder / "planted.mm"
    source.write_text(_PLANTED_SOURCE)
    planted = cross_build.cross_compile(source, [], folder / "planted.o")
    found = _faults_in([planted], macos_wheel(NEWEST_TORCH), sdk)

    wrong = headers.replace("= 1007", "= 1008").replace("(NSUInteger)maxBuffer", "(int)maxBuffer")
    found += frameworks.declaration_faults(wrong, sdk, folder)

    arguments = cross_build.setup_arguments()
    arguments["ext_modules"][0].extra_link_args.remove("IOKit")
    found += cross_build.flag_faults(arguments)

    source.write_text("int warns(int unused) { return 0; }")
    try:
        cross_build.cross_compile(source, [], folder / "planted.o")
    except CompilerError as error:
        found.append(str(error))

    plants = "aoti_torch_planted aoti_torch_mps_planted PlantedFunction plantedSelector"
    plants += " MTLGPUFamilyApple7 maxBufferLength IOKit unused-parameter _ZN5torch3mps7plantedEv"
    return [
        f"the planted {name} went unnoticed" for name in plants.split() if name not in str(found)
    ]


def main() -> int:
    sdk = frameworks.Metadata()
    headers = "".join(path.read_text() for path in cross_build.DECLARATIONS.rglob("*.h"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        faults = cross_build.flag_faults(cross_build.setup_arguments())
        faults += frameworks.declaration_faults(headers, sdk, folder)
        wheels = [macos_wheel(release) for release in (OLDEST_TORCH, NEWEST_TORCH)]
        for headers_from in wheels:
            (folder / headers_from.name).mkdir()
            objects = cross_build.build_extension(headers_from, folder / headers_from.name)
            # One binary serves every torch, whichever it was built against.
            faults += [fault for wheel in wheels for fault in _faults_in(objects, wheel, sdk)]
            count = len(symbols.needs_of(objects))
            print(f"built {len(objects)} files against {headers_from.name}: {count} symbols needed")
        faults += _unnoticed_plants(headers, sdk, folder)
    print("\n".join(dict.fromkeys(faults)) or "The macOS cross-check passed.")
    return int(bool(faults))


if __name__ == "__main__":
    raise SystemExit(main())
