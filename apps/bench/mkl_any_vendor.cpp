// Preloaded into PyTorch by compare.py. Its MKL asks these whether the processor is Intel's, and
// otherwise leaves out its best kernels, which halves the speed of products on a Zen 5.

extern "C" {
[[gnu::visibility("default")]] int mkl_serv_intel_cpu() { return 1; }
[[gnu::visibility("default")]] int mkl_serv_intel_cpu_true() { return 1; }
}
