"""Declares every CUDA C++ kernel of the package, with its floating-point behaviour and all its variants."""

from dataclasses import dataclass, replace
from itertools import product


@dataclass(frozen=True)
class KernelSpec:
    source: str  # relative to native/
    fuses_multiply_add: bool
    flushes_subnormals: bool
    macros: tuple[tuple[str, str], ...] = ()

    def variant(self, **macros: object) -> "KernelSpec":
        """Returns this kernel with these macros. It must be in `ALL_KERNELS`, which a build ahead of time covers."""
        if (spec := self.with_macros(**macros)) not in ALL_KERNELS:
            raise LookupError(f"{spec} is not among the declared kernels")
        return spec

    def with_macros(self, **macros: object) -> "KernelSpec":
        return replace(self, macros=tuple(sorted((name, str(value)) for name, value in macros.items())))

    def __str__(self) -> str:
        return " ".join([self.source, *(f"{name}={value}" for name, value in self.macros)])


# These three must equal the CPU to the bit.
SIMULATOR = KernelSpec("sim/simulator.cu", fuses_multiply_add=False, flushes_subnormals=False)
ENVIRONMENT = KernelSpec("sim/environment.cu", fuses_multiply_add=False, flushes_subnormals=False)
PLASTICITY = KernelSpec("plasticity/plasticity.cu", fuses_multiply_add=False, flushes_subnormals=False)
CFC = KernelSpec("nn/cfc.cu", fuses_multiply_add=True, flushes_subnormals=False)

ANY_STRATEGY = "-1"
# A wide sweep of one of these gets a kernel without the other strategies. The values are from sim/state.hpp.
STRATEGY_KERNELS = {
    "taker": "kTaker",
    "maker": "kMaker",
    "momentum": "kMomentum",
    "mean-reversion": "kMeanReversion",
    "vwap": "kVwap",
}

_VIEWS = list(product(("Book", "Bar"), ("int32_t", "int64_t")))  # VIEW and NUMBER
_SIM_OPTIONS = [(1, 0, ANY_STRATEGY), (0, 1, ANY_STRATEGY)]  # HAS_TABLE, HAS_MEMBERS and ONLY_STRATEGY
_SIM_OPTIONS += [(0, 0, strategy) for strategy in (ANY_STRATEGY, *STRATEGY_KERNELS.values())]
ALL_KERNELS = (
    *(
        SIMULATOR.with_macros(VIEW=view, NUMBER=number, HAS_TABLE=file, HAS_MEMBERS=members, ONLY_STRATEGY=strategy)
        for (view, number), (file, members, strategy) in product(_VIEWS, _SIM_OPTIONS)
    ),
    *(
        SIMULATOR.with_macros(VIEW=view, NUMBER=number, HAS_TABLE=0, HAS_MEMBERS=0, ONLY_STRATEGY="kMaker", IS_PLAIN=1)
        for view, number in _VIEWS[:2]  # books
    ),
    *(ENVIRONMENT.with_macros(VIEW=view, NUMBER=number) for view, number in _VIEWS),
    PLASTICITY,
    CFC,
)
