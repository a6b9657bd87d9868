#pragma once

#include <cstdint>

namespace troupe::cpu {

/// While this lives, the calling thread reads and writes subnormal floats as zeros.
class FlushToZero {
 public:
  FlushToZero() { set_mode(before_ | flush_bits); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;
  ~FlushToZero() { set_mode(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t flush_bits = 0x8040;  // FTZ and DAZ, in MXCSR.
  static uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(uint64_t bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
  static constexpr uint64_t flush_bits = 1 << 24;  // FZ, in FPCR.
  static uint64_t mode() {
    uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
#error "Troupe runs on x86-64 and on 64-bit Arm"
#endif

  uint64_t before_ = mode();
};

}  // namespace troupe::cpu
