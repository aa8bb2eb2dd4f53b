"""The inner products by which adapters can be compared."""

from typing import Literal

# `frobenius` is ⟨ΔW_i, ΔW_j⟩. `output` is ⟨ΔW_iΔW_iᵀ, ΔW_jΔW_jᵀ⟩, in which the row space of lora_A cancels.
# `activation` is tr(ΔW_i C ΔW_jᵀ), for the second moment C of the module's input in the base model.
Metric = Literal["frobenius", "output", "activation"]
MetricSetting = Literal["auto", Metric]


def is_linear_metric(metric: Metric) -> bool:
    """Return whether the metric is linear in the updates. Only then is it signed, and a component an update."""
    return metric != "output"
