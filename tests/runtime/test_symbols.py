import pytest
from llvmlite import binding as llvm

from nbtensor._runtime import symbols
from tests.checks import run_python

CALLER = """
declare double @tan(double)
declare double @_unknown(double)
@table = global [2 x double] [double 1.0, double 2.0]
define double @caller(double %x) {
  %a = call double @tan(double %x)
  %b = call double @_unknown(double %a)
  %c = frem double %b, %x
  ret double %c
}
"""


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "pc-windows-msvc-elf", "apple-darwin"])
def test_undefined_symbols_include_those_that_the_code_generator_adds(system):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(f"{llvm.get_process_triple().partition('-')[0]}-{system}")
    code = target.create_target_machine(codemodel="default").emit_object(llvm.parse_assembly(CALLER))
    assert symbols.undefined(code) == {"tan", "_unknown", "fmod"}


APPLY = """
import math
from llvmlite import binding as llvm
from nbtensor._kernels.scalar.program import define
from nbtensor._runtime import symbols
from nbtensor._runtime.kernel import Kernel

def apply(name):
    Kernel(define(f"{name}(task, x)", [f"x[0] = math.{name}(x[0])"])).run(1, x := np.zeros(1))
    return x[0]
"""


def test_an_unresolved_symbol_raises_fresh_and_cached_and_other_kernels_still_load(tmp_path):
    broken = """
from nbtensor._runtime.direct import builtins
llvm.add_symbol("absent", 1)  # as Numba might, in one process only
builtins.BUILTINS[math.tan] = lambda e, x: builtins.libm("absent", e, x)
"""
    attempts = """
for attempt in range(2):
    try:
        apply("tan")
    except RuntimeError as error:
        print(error)
print(apply("cos"), "nbtensor._runtime.direct" in sys.modules)
"""
    for start, compiles in ((broken, True), ("", False)):
        *errors, result = run_python(APPLY + start + attempts, NBTENSOR_CACHE_DIR=tmp_path).splitlines()
        assert len(errors) == 2 and all("it calls absent, which the C library" in x for x in errors)
        assert result == f"1.0 {compiles}"


def test_symbols_that_others_give_llvm_do_not_replace_the_c_library():
    assert run_python(APPLY + 'llvm.add_symbol("tan", symbols.address("cos")); print(apply("tan"))') == "0.0"
