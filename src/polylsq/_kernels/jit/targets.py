"""The processors that kernels are compiled for, and LLVM's code generation for them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

lazy import llvmlite.binding as llvm

from polylsq._kernels.jit.signatures import CHECK_BOUNDS

# The instruction set extensions that LLVM enables for each level of the x86-64 psABI.
_V2 = ("cmov", "cx16", "sahf", "popcnt", "crc32", "sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


class Target(NamedTuple):
    """A processor model and the features that its code may use, by their names in LLVM."""

    cpu: str
    features: Mapping[str, bool]

    def is_suitable_for(self, host: Target) -> bool:
        """Return whether `host` can run this target's code, and has no wider vectors."""
        has_features = all(
            host.features.get(name) for name, is_used in self.features.items() if is_used
        )
        return has_features and host.features.get("avx512f", False) == ("avx512f" in self.features)

    def create_machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=self.cpu,
            features=llvm.FeatureMap(self.features).flatten(),
            opt=1 if CHECK_BOUNDS else 2,
            jit=True,
        )

    def generate_code(self, bitcode: bytes) -> bytes:
        """Optimise the processor-independent `bitcode` of a kernel, and return object code."""
        machine, module = self.create_machine(), llvm.parse_bitcode(bitcode)
        options = llvm.create_pipeline_tuning_options(1 if CHECK_BOUNDS else 3)
        pass_builder = llvm.create_pass_builder(machine, options)
        pass_builder.getModulePassManager().run(module, pass_builder)
        for function in module.functions:
            if function.name.startswith(("numba_", "NRT_")):
                # The code would crash any process that loads it without importing Numba.
                raise TypeError(
                    f"the kernel needs Numba's runtime; remove the call to {function.name}"
                )
        return bytes(machine.emit_object(module))


_ARM64_TARGETS = (Target("generic", {}),)  # only the mandatory features, which include NEON
_WHEEL_TARGETS = {
    "x86_64": (
        Target("x86-64-v3", dict.fromkeys(_V3, True)),
        # By default, LLVM vectorises scalar loops for this model with 256-bit registers.
        Target("x86-64-v4", dict.fromkeys(_V4, True) | {"prefer-256-bit": False}),
    ),
    "aarch64": _ARM64_TARGETS,
    "arm64": _ARM64_TARGETS,
}


@functools.cache
def detect_host() -> Target:
    """Return this processor. LLVM reports AVX and AVX-512 only if the OS saves their registers."""
    return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features())


def get_wheel_targets() -> tuple[Target, ...]:
    """Return the targets of a wheel for this architecture. Other architectures have none."""
    return _WHEEL_TARGETS.get(llvm.get_process_triple().partition("-")[0], ())


def select_wheel_target(host: Target) -> Target | None:
    return next((target for target in get_wheel_targets() if target.is_suitable_for(host)), None)
