"""For examining the models of a started engine, as `despina check` does."""

from despina.backend.numpy1 import REMOVED as REMOVED_FROM_NUMPY
from despina.backend.rows import RowFinding
from despina.engine.inspection import Inspection, backend_needs, inspect_models, probe_model_rows

__all__ = ["REMOVED_FROM_NUMPY", "Inspection", "RowFinding", "backend_needs", "inspect_models", "probe_model_rows"]
