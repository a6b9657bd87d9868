#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "protocol/state.hpp"
#include "protocol/version.hpp"

namespace troupe::pipeline {

/// How a `TensorValues` lies in memory. A matrix may have gaps between its rows, which a copy keeps
/// so that a stage can compute on it as fast.
struct MemoryLayout {
  struct Slot {
    std::string name;
    DType dtype = DType::f32;
    Shape shape;
    Strides strides;

    /// From the first element to the last.
    int64_t bytes() const;
    TROUPE_FIELDS(name, dtype, shape, strides)
  };

  int64_t updates = 0;
  std::vector<Slot> slots;

  int64_t bytes() const;
  TROUPE_FIELDS(updates, slots)
};

/// A tensor's values in host memory, which never change once they are written. Any thread may call
/// it.
///
/// One stage at a time may share the memory. That stage calls `unshare` before it changes the
/// values, so a copy is made only if someone still holds the old ones by then.
class KeptTensor {
 public:
  KeptTensor(TensorValues values, bool is_shared);
  /// Its bytes are still to be written.
  explicit KeptTensor(MemoryLayout layout);

  const MemoryLayout& layout() const { return layout_; }
  /// The slots' bytes count as lying end to end.
  void read(int64_t position, std::span<std::byte> into) const;
  void write(int64_t position, std::span<const std::byte> bytes);

  /// The memory itself, for a stage to share; nothing if another stage does.
  std::optional<TensorValues> share();
  TensorValues copy() const;
  void unshare();
  /// The stage will never touch the memory again.
  void give_back();

 private:
  /// Calls `visit(memory, bytes before it)` for each part of a range of bytes.
  void for_each_part(int64_t position, int64_t bytes, const auto& visit) const;

  MemoryLayout layout_;
  mutable std::mutex mutex_;
  TensorValues values_;
  bool is_shared_ = false;
};

using KeptPtr = std::shared_ptr<KeptTensor>;
using KeptTensors = std::vector<std::pair<StateKey, KeptPtr>>;

}  // namespace troupe::pipeline
