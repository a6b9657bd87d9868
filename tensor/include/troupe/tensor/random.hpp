#pragma once

// Random numbers are counter-based: they depend on a key and on how many draws were made under it,
// never on which process or thread computes them.

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Mixes numbers, or a seed and a name, into a key.
uint64_t random_key(std::initializer_list<uint64_t> parts);
uint64_t random_key(uint64_t seed, std::string_view name);

/// Restarts the calling thread's random numbers under the key `seed`. Threads start with key 0.
void manual_seed(uint64_t seed);

/// Where a thread is in its random numbers.
struct RandomState {
  uint64_t key = 0;
  uint64_t calls = 0;
  Tensor tensor;       ///< If defined, a `RandomDraw::key` to use instead of `key`.
  uint64_t scale = 1;  ///< Multiplies that tensor's second number.
};

/// Draws from `key` until the scope ends, and then goes on where the thread left off.
class [[nodiscard]] UseRandomKey {
 public:
  explicit UseRandomKey(uint64_t key) : UseRandomKey(RandomState{key}) {}
  /// From a `RandomDraw::key`, which a replayed graph reads anew each time.
  explicit UseRandomKey(Tensor key) : UseRandomKey(RandomState{.tensor = std::move(key)}) {}
  explicit UseRandomKey(RandomState state);
  UseRandomKey(const UseRandomKey&) = delete;
  UseRandomKey& operator=(const UseRandomKey&) = delete;
  ~UseRandomKey();

 private:
  RandomState outer_;
};

/// Names one endless sequence of random numbers, which kernels can produce again and again.
struct RandomDraw {
  /// Two contiguous i64: the key, and a number that kernels add to `call`, wrapping around. They
  /// are in device memory so that a replayed graph can be given new ones.
  Tensor key;
  uint64_t call = 0;
};

RandomDraw next_draw(Device device = {});

/// Uniform on [0, 1); standard normal; uniform on the integers in [low, high).
Tensor rand(const Shape& shape, TensorOptions options = {});
Tensor randn(const Shape& shape, TensorOptions options = {});
Tensor randint(int64_t low, int64_t high, const Shape& shape, Device device = {});

/// Fill a floating-point tensor in place.
void uniform_(const Tensor& x, double low, double high);
void normal_(const Tensor& x, double mean, double deviation);

/// While `training`, zeroes each element with probability `p` and scales the rest by 1 / (1 - p).
Tensor dropout(const Tensor& x, double p, bool training = true);

}  // namespace troupe
