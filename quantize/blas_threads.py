"""Lets the idle threads of NumPy's OpenBLAS sleep. It has an effect only if it is imported before NumPy.

By default they spin for 2^26 cycles after each product, on the cores that onnxruntime is about to use.
"""

import os

os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
