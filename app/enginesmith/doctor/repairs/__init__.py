"""Rewrites that make a refused graph build. Each lives in a file of its own; see `catalog`."""

from enginesmith.doctor.repairs.search import Repaired, apply_proved, free_batch, repair_model
from enginesmith.doctor.repairs.steps import replay

__all__ = ["Repaired", "apply_proved", "free_batch", "repair_model", "replay"]
