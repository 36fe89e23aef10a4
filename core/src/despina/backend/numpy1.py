"""Recognises code that was written for numpy 1, which Triton's image has, when it fails on numpy 2."""

import re

import numpy as np

REMOVED = frozenset(
    """
    DataSource Inf Infinity NAN NINF NZERO NaN PINF PZERO RankWarning VisibleDeprecationWarning AxisError ComplexWarning
    alltrue asfarray byte_bounds cast cfloat clongfloat compare_chararrays compat complex_ cumproduct deprecate
    find_common_type float_ in1d infty issctype issubclass_ issubsctype longcomplex longfloat mat math maximum_sctype
    msort obj2sctype product recfromcsv recfromtxt round_ row_stack safe_eval sctype2char sctypes singlecomplex sometrue
    string_ trapz unicode_ bool8 int0 uint0 object0 str0 bytes0 void0
    """.split()  # noqa: SIM905 - a list would take a line for each name
)
"""Names that numpy 1.26 has and some release of numpy 2 lacks. `int` and `float` went before 1.26."""

_NAME = f"({'|'.join(sorted(REMOVED))})"
_SYMPTOMS = re.compile(
    "|".join(
        (
            "was removed (in the|from the ndarray class in) NumPy 2",
            f"module 'numpy' has no attribute '{_NAME}'",
            f"cannot import name '{_NAME}' from 'numpy'",
            f"data type '{_NAME}' not understood",
            r"'numpy\.\w+' object has no attribute '(itemset|newbyteorder|ptp|tostring)'",
            r"No module named 'numpy\.(compat|lib\.(arraypad|arraysetops|function_base|shape_base|type_check|utils))'",
            "only 0-dimensional arrays can be converted to Python scalars",
            "Unable to avoid copy while creating an array",
            "The binary mode of fromstring is removed",
            r"Python integer -?\d+ out of bounds for u?int",
            "Calling nonzero on 0d arrays is not allowed",
            "The truth value of an empty array is ambiguous",
            r"Calling np\.sum\(generator\)",
            r"reshape\(\) got an unexpected keyword argument 'newshape'",
            r"(percentile|quantile)\(\) got an unexpected keyword argument 'interpolation'",
            # An extension module that was compiled against numpy 1.
            r"numpy\.dtype size changed|numpy\.core\.multiarray failed to import|_ARRAY_API not found",
        )
    )
)
FIX = "start the server with --numpy=1, or put numpy<2 in the model's own environment if it has one"


def numpy_advice(message: str) -> str:
    """A sentence if this error message is one that numpy 2 gives for code that works on numpy 1. Else nothing."""
    if np.__version__.startswith("1.") or FIX in message or not _SYMPTOMS.search(message):
        return ""
    return f"This model runs on numpy {np.__version__}, and may have been written for numpy 1, as Triton has; {FIX}."
