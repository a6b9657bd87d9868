// Preloaded into PyTorch by compare.py. Its MKL asks these whether the processor is Intel's, and
// otherwise leaves out its best kernels, which halves the speed of products on a Zen 5.

extern "C" {
[[gnu::visibility("default")]] int mkl_serv_intel_cpu() { return 1; }
[[gnu::visibility("default")]] int mkl_serv_intel_cpu_true() { return 1; }

// MKL 2026 asks these for the two above.
using Question = int (*)();
[[gnu::visibility("default")]] Question mkl_serv_get_cpu() { return mkl_serv_intel_cpu; }
[[gnu::visibility("default")]] Question mkl_serv_get_cpu_true() { return mkl_serv_intel_cpu_true; }
}
