"""Compilation of LLVM assembly to a function that Python can call, or to PTX for an NVIDIA driver."""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import llvmlite.binding as llvm

_PTX_TRIPLE = "nvptx64-nvidia-cuda"

# llvmlite's context is shared by the whole process.
_llvm_lock = threading.Lock()


# LLVM options as (value, default). The default machine scheduler serializes independent instructions.
_OPTIONS = {"enable-misched": ("false", "true")}
_X86_OPTIONS = _OPTIONS | {
    # This scheduler causes fewer register spills, and still interleaves independent instructions.
    "pre-RA-sched": ("list-ilp", "default"),
    "max-sched-reorder": ("0", "6"),
    "disable-machine-cse": ("true", "false"),  # the graph has no common subexpressions
}


@contextmanager
def configure_llvm(triple: str) -> Iterator[None]:
    """Hold the LLVM lock, with the options for the target `triple` set."""
    options = _X86_OPTIONS if triple.startswith("x86_64") else _OPTIONS
    with _llvm_lock, ExitStack() as restore:
        for name, (value, default) in options.items():
            llvm.set_option("evoctl", f"-{name}={value}")
            restore.callback(llvm.set_option, "evoctl", f"-{name}={default}")
        yield


@functools.cache
def get_host_features() -> str:
    """Initialize the native target, and return the host CPU's features as a comma-separated list."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return str(llvm.get_host_cpu_features().flatten())


def get_simd_width() -> int:
    """Return the number of float32 values in one SIMD register of the host."""
    features = get_host_features().split(",")
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


class MachineCode:
    """The JIT-compiled `void kernel(ptr, ptr)` of `assembly`.

    It owns the target machine, the engine and the function, because llvmlite crashes if one outlives another.
    """

    def __init__(self, assembly: str) -> None:
        triple = llvm.get_process_triple()
        with configure_llvm(triple):
            features = get_host_features()
            machine = llvm.Target.from_triple(triple).create_target_machine(
                cpu=llvm.get_host_cpu_name(), features=features, opt=1, reloc="pic", codemodel="small", jit=True
            )
            module = llvm.parse_assembly(assembly)
            module.triple = triple
            module.verify()
            # llvmlite's own memory manager keeps code and constants together, as the small code model needs.
            self._engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")
        # ctypes releases the GIL for the call, so plain threads run it in parallel.
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self.address)

    def __call__(self, job: int, scratch: int) -> None:
        self._function(job, scratch)


def compile_to_ptx(assembly: str) -> str:
    """Return `assembly` as PTX for sm_60, which the driver compiles for any later GPU.

    Without fast-math flags LLVM specifies the rounding of each operation, so the driver cannot contract them.
    """
    with configure_llvm(_PTX_TRIPLE):
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple(_PTX_TRIPLE).create_target_machine(cpu="sm_60", opt=2)
        module = llvm.parse_assembly(assembly)
        module.triple = _PTX_TRIPLE
        module.data_layout = str(machine.target_data)
        module.verify()
        # These passes unroll loops and promote arrays to registers, of which a GPU thread has 255.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return str(machine.emit_assembly(module))
