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

/// Restarts the calling thread's random numbers under the key `seed`. Throws during a capture.
///
/// Without a seed, the main thread has key 0, or after `rpc::init` a key for its rank. Any other
/// thread gets a key of its own, derived from that process key, the main thread's seed, and the
/// order in which threads first draw.
void manual_seed(uint64_t seed);

/// Troupe's own: sets the process key, which is 0 by default; see `manual_seed`.
void set_process_key(uint64_t key);
/// Troupe's own: a new key for work that the calling thread starts. The thread's own random numbers
/// are not affected.
uint64_t branch_key();

/// Troupe's own: a thread's position in its sequence of random draws.
struct RandomState {
  uint64_t key = 0;
  uint64_t calls = 0;
  Tensor tensor;          ///< If defined, a key in device memory to use instead of `key`.
  uint64_t scale = 1;     ///< Multiplies the second element of `tensor`, the call offset.
  uint64_t branches = 0;  ///< Counts the calls of `branch_key`.
  bool is_seeded = true;  ///< If not, the first draw chooses `key`.
};

/// Draws from `key` until the scope ends, and then goes on where the thread left off.
class [[nodiscard]] UseRandomKey {
 public:
  explicit UseRandomKey(uint64_t key) : UseRandomKey(RandomState{key}) {}
  /// Troupe's own.
  explicit UseRandomKey(RandomState state);
  UseRandomKey(const UseRandomKey&) = delete;
  UseRandomKey& operator=(const UseRandomKey&) = delete;
  ~UseRandomKey();

 private:
  RandomState outer_;
};

/// `rand` is uniform on [0, 1), and `randn` is standard normal. `randint` is uniform on the
/// integers in [low, high); it is an `InputError` unless there are from 1 to 2^40 of them.
Tensor rand(const Shape& shape, TensorOptions options = {});
Tensor randn(const Shape& shape, TensorOptions options = {});
Tensor randint(int64_t low, int64_t high, const Shape& shape, Device device = {});

/// The integers in [0, n) in a random order, as i64.
Tensor randperm(int64_t n, Device device = {});

/// Draws positions in `weights`, [choices] or [rows, choices], each with a chance in proportion to
/// its weight. It gives i64 [samples] or [rows, samples]. A weight that is negative or not finite
/// is an `InputError` from the kernel, and so is a row with too few positive weights. On a GPU or a
/// stream with a thread, that is thrown at the next wait.
Tensor multinomial(const Tensor& weights, int64_t samples, bool replacement = false);

/// Fill a floating-point tensor in place.
void uniform_(const Tensor& x, double low, double high);
void normal_(const Tensor& x, double mean, double deviation);

/// While `training`, zeroes each element with probability `p` and scales the rest by 1 / (1 - p).
/// A `p` outside [0, 1] is an `InputError`.
Tensor dropout(const Tensor& x, double p, bool training = true);

}  // namespace troupe
