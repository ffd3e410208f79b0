"""Every CUDA C++ kernel of the package, with its float behaviour and all its variants."""

from dataclasses import dataclass, replace
from itertools import product

Macros = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class KernelSpec:
    source: str  # under native/
    fuses_multiply_add: bool
    flushes_subnormals: bool
    macros: Macros = ()

    def variant(self, **macros: object) -> "KernelSpec":
        """Only those in `ALL_KERNELS` exist, so that a build ahead of time leaves a run nothing to compile."""
        if (own := _with(self, macros)) not in ALL_KERNELS:
            raise LookupError(f"{own} is not among the declared kernels")
        return own

    def __str__(self) -> str:
        return " ".join([self.source, *(f"{name}={value}" for name, value in self.macros)])


def _with(recipe: KernelSpec, macros: dict[str, object]) -> KernelSpec:
    return replace(recipe, macros=tuple(sorted((name, str(value)) for name, value in macros.items())))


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
    "mean-reversion": "kReversion",
    "vwap": "kVwap",
}

_VIEWS: list[dict[str, object]] = [
    {"VIEW": view, "NUMBER": number} for view, number in product(("Book", "Bar"), ("int32_t", "int64_t"))
]
_TEAMS = [
    (1, 0, ANY_STRATEGY),
    (0, 1, ANY_STRATEGY),
    *((0, 0, own) for own in (ANY_STRATEGY, *STRATEGY_KERNELS.values())),
]
ALL_KERNELS = (
    *(
        _with(SIMULATOR, view | {"HAS_FILE": file, "HAS_MEMBERS": members, "ONLY_STRATEGY": only})
        for view, (file, members, only) in product(_VIEWS, _TEAMS)
    ),
    *(_with(ENVIRONMENT, view) for view in _VIEWS),
    PLASTICITY,
    CFC,
)
