#pragma once

#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

using StorageSet = std::set<std::weak_ptr<Storage>, std::owner_less<>>;

/// The memory that captured work has to do with.
struct Footprint {
  StorageSet made;     ///< On any device.
  StorageSet used;     ///< In any way.
  StorageSet written;  ///< Changed in place.
  StorageSet saved;    ///< Kept for a backward pass, or read by one.
};

/// Marks the calling thread as capturing, and collects what the work does on the host that a replay
/// must do too.
class Capture {
 public:
  struct Leaf {
    Tensor tensor;
    Tensor earlier_grad;
  };

  struct Effects {
    std::vector<Leaf> leaves;  ///< Those whose `grad()` the work sets or adds to.
    Footprint memory;
  };

  /// `outer` is the stream that was current before.
  Capture(StreamPtr outer, Effects& effects);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// The calling thread's, or null.
  static Capture* current() { return open_; }
  static Capture* on(Device device);
  /// Different for every capture; 0 if there is none.
  static uint64_t current_id();

  const StreamPtr& outer() const { return outer_; }
  /// Call it before the leaf's gradient changes.
  void note_gradient(const Tensor& leaf);
  Footprint& memory() { return effects_->memory; }
  /// Throws if `x` is on another device and the work did not make it, since no replay reaches it.
  void expect_within_reach(std::string_view action, const Tensor& x) const;

 private:
  static inline thread_local Capture* open_ = nullptr;

  StreamPtr outer_;
  Effects* effects_;
  uint64_t id_;
};

/// Tells the calling thread's capture, if there is one, of new memory.
void note_made(const std::shared_ptr<Storage>& storage);

/// Throws if kernels on `device` are being captured. `remedy` ends the message.
void refuse_capture(Device device, std::string_view action, std::string_view remedy);

}  // namespace troupe
