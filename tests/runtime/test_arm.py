"""The code that Arm gets, cross-compiled on any machine. `tests/platforms` checks its values."""

import json
import re

import pytest
from llvmlite import binding as llvm

from tests.checks import run_python

CROSS_COMPILE = """
    import json, platform
    from llvmlite import binding as llvm
    from nbtensor._kernels.cpu import byte_tiles, coded_tiles, tiled_product
    from nbtensor._kernels.schemes import nf4
    from nbtensor._runtime import scheduler
    from nbtensor._runtime.direct import compiler

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    llvm.get_process_triple, platform.machine = lambda: "aarch64-unknown-linux-gnu", lambda: "aarch64"
    functions = {
        "bytes": byte_tiles.multiplier.__wrapped__(),
        "floats": tiled_product._strip.__wrapped__(np.dtype("float32"), False, False),
        "nibbles": coded_tiles._packer.__wrapped__(nf4.SCHEME, False, False),
        "pool": scheduler.serve.__wrapped__(),
    }
    print(json.dumps({name: compiler.assembly(function) for name, function in functions.items()}))
"""


def busiest_block(assembly, instruction):
    return max(
        re.split(r"\.LBB\w+:|\tb\.\w+\t", assembly), key=lambda block: block.count(f"\t{instruction}\t")
    )


@pytest.mark.parametrize(
    ("cpu", "features", "product"), [("neoverse-n1", "+dotprod", "sdot"), ("cortex-a72", "", "smull")]
)
def test_arm_gets_its_own_instructions_and_tiles_that_fit_its_registers(cpu, features, product):
    llvm.initialize_all_targets()
    try:
        llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    except RuntimeError:
        pytest.skip("needs LLVM's AArch64 target")
    found = json.loads(run_python(CROSS_COMPILE, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features))
    for name, instruction, count in (("bytes", product, 64), ("floats", "fmla", 96)):
        loop = busiest_block(found[name], instruction)
        assert loop.count(f"\t{instruction}\t") == count and not re.search(r"\tq\d+, .*\[sp", loop)
    assert "\ttbl\t" in found["nibbles"] and "\tbsl\t" not in found["nibbles"]
    assert "\tisb" in found["pool"] and "\tldar\t" in found["pool"]
