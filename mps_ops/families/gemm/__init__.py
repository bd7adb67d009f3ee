"""This family is GEMM. Other families share its cores and its epilogue."""
