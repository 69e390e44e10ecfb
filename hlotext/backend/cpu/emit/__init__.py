"""Writes LLVM IR for kernels, as their schedules say."""
