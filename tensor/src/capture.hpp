#pragma once

#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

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
    std::set<std::weak_ptr<Storage>, std::owner_less<>> written;  ///< Changed in place.
  };

  /// `outer` is the stream that was current before.
  Capture(StreamPtr outer, Effects& effects);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// The calling thread's, or null.
  static Capture* on(Device device);
  /// Different for every capture; 0 if there is none.
  static uint64_t current_id();

  const StreamPtr& outer() const { return outer_; }
  /// Call it before the leaf's gradient changes.
  void note_gradient(const Tensor& leaf);
  void note_write(const Tensor& x) { effects_->written.insert(x.storage()); }

 private:
  StreamPtr outer_;
  Effects* effects_;
  uint64_t id_;
};

/// Throws if kernels on `device` are being captured. `remedy` ends the message.
void refuse_capture(Device device, std::string_view action, std::string_view remedy);

}  // namespace troupe
