"""The project's targets for its own overhead, worked out from the results of a run."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from ..runner import ratio


class Target(NamedTuple):
    name: str
    value: float | None
    # None for a figure that is only there to compare with.
    must: float | None
    aim: float | None = None

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        if self.must is None:
            return "for comparison"
        if self.value > self.must:
            return "MISSED"
        return "met" if self.aim is None else "aim met" if self.value <= self.aim else "must met, aim missed"


def evaluate(results: list[dict[str, Any]]) -> list[Target]:
    found = {(result["workload"], result["arm"]): result for result in results if result["status"] == "ok"}

    def of(figure: Callable[..., float], *arms: str) -> float | None:
        """An arm is "name", or "name@workload" if that is not mlp."""
        keys = [(workload or "mlp", name) for name, _, workload in (arm.partition("@") for arm in arms)]
        return figure(*(found[key] for key in keys)) if all(key in found for key in keys) else None

    def syncs(*arms: Any) -> float:
        return float(max(arm["syncs"] for arm in arms))

    def extra_ops(arm: Any, fp32: Any) -> float:
        return float(arm["ops"] - fp32["ops"])

    def peak(*arms: str) -> float | None:
        """The MLP's few kilobytes would show only fixed costs, so memory is the transformer's."""
        return of(lambda arm, other: arm["peak_bytes"] / other["peak_bytes"], *(f"{arm}@transformer" for arm in arms))

    def growth(*arms: Any) -> float:
        return float(max(arm["endurance"]["after"]["bytes"] / arm["endurance"]["before"]["bytes"] for arm in arms))

    o1, o2, native = "builtin-O1-fp16", "builtin-O2-fp16", "native-fp16"
    apex1, apex2, stock1, stock2 = "apex-O1-fp16", "apex-O2-fp16", "stock-O1-fp16", "stock-O2-fp16"
    steps = found.get(("mlp", o1), {}).get("endurance", {}).get("steps", 0)
    return [
        Target("Time: built-in O1, against native AMP", of(ratio, o1, native), 1.00, 0.90),
        Target("Time: built-in O2, against native AMP", of(ratio, o2, native), 0.92, 0.80),
        Target("Time: apex engine O1, against stock", of(ratio, apex1, stock1), 0.70, 0.60),
        Target("Time: apex engine O2, against stock", of(ratio, apex2, stock2), 0.90, 0.80),
        Target("Host syncs a step: built-in O1 and O2", of(syncs, o1, o2), 1),
        Target("Host syncs a step: apex engine O1 and O2", of(syncs, apex1, apex2), 1),
        Target("Host syncs a step: built-in, fused optimizer", of(syncs, f"{o1}@mlp-fused", f"{o2}@mlp-fused"), 1, 0),
        Target("Ops beyond fp32's: built-in O2, 20 layers", of(extra_ops, o2, "fp32"), 16),
        Target("Ops beyond fp32's: built-in O2, 200 layers", of(extra_ops, f"{o2}@mlp-deep", "fp32@mlp-deep"), 16),
        Target("Peak memory: built-in O1, against native AMP", peak(o1, native), 1.02),
        Target("Peak memory: apex engine O1, against native AMP", peak(apex1, native), 1.02),
        Target("Peak memory: built-in O2, against stock", peak(o2, stock2), 1.00),
        Target("Peak memory: apex engine O2, against stock", peak(apex2, stock2), 1.00),
        *(
            Target(f"Time of ten times the layers: {label}", of(ratio, f"{arm}@mlp-deep", arm), 10)
            for label, arm in (
                ("built-in O1", o1),
                ("built-in O2", o2),
                ("apex engine O1", apex1),
                ("apex engine O2", apex2),
            )
        ),
        Target("Time of ten times the layers: plain fp32", of(ratio, "fp32@mlp-deep", "fp32"), None),
        Target(f"Memory after {steps:,} steps, against before: built-in", of(growth, o1, o2), 1.00),
        Target(f"Memory after {steps:,} steps, against before: apex engine", of(growth, apex1, apex2), 1.00),
    ]
