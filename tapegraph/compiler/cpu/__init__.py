"""The compiler's second target: vectorised, threaded loops for a CPU, through LLVM."""
