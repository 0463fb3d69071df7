"""Fused Triton kernels, each beside the plain torch function that it stands in for.

`NAME.py` holds the plain twin and the check of one against the other. `NAME_triton.py` is imported
only when the fused form is first called, so nothing here needs Triton on a CPU.
"""
