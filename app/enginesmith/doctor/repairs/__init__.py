"""Rewrites that make a refused graph build. Each lives in a file of its own; see `catalog`."""

from enginesmith.doctor.repairs.search import Repaired, free_batch, prevent_hangs, repair_model
from enginesmith.doctor.repairs.steps import replay

__all__ = ["Repaired", "free_batch", "prevent_hangs", "repair_model", "replay"]
