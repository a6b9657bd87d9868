#pragma once

#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

using StorageSet = std::set<std::weak_ptr<Storage>, std::owner_less<>>;

/// The storages that captured work touches.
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
  /// What the work does with one leaf's `grad()`.
  struct Leaf {
    Tensor tensor;
    Tensor earlier_grad;
    bool is_met = false;
    bool is_read = false;
    bool is_read_first = false;         ///< Read before the work has set it or added to it.
    bool is_read_while_unsure = false;  ///< Read when only the device knows if there is a gradient.
    bool is_set = false;
    bool is_set_in_branch = false;
    bool is_sure = false;        ///< The work leaves a gradient, whichever branches it takes.
    bool may_be_missed = false;  ///< Some addition depends on the branches.
    Tensor is_reached;           ///< If defined, such additions set this boolean on the device.
  };

  struct Effects {
    /// Null if `leaf` is not among `leaves`.
    Leaf* find(const Tensor& leaf);

    std::vector<Leaf> leaves;
    Footprint memory;
  };

  /// While this scope lasts, the kernels belong to a branch or a loop, which a replay may skip.
  class [[nodiscard]] Branch {
   public:
    Branch() {
      ++open_->branches_;
      open_->has_branched_ = true;
    }
    Branch(const Branch&) = delete;
    Branch& operator=(const Branch&) = delete;
    ~Branch() { --open_->branches_; }
  };

  /// `outer` is the stream that was current before.
  Capture(StreamPtr outer, Effects& effects);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// The calling thread's capture, or null.
  static Capture* current() { return open_; }
  static Capture* on(Device device);
  /// Different for every capture; 0 if there is none.
  static uint64_t current_id();

  const StreamPtr& outer() const { return outer_; }
  // Call these before the work reads, sets or adds to the leaf's gradient.
  void note_reading(const Tensor& leaf);
  void note_setting(const Tensor& leaf, bool is_defined);
  /// `condition` belongs to the gradient that is added; see conditional_gradient.hpp.
  void note_addition(const Tensor& leaf, const Tensor& condition);
  /// Whether the work has called the leaf's `grad` or `set_grad`.
  bool has_accessed_grad(const Tensor& leaf) const;

  const std::vector<Leaf>& leaves() const { return effects_->leaves; }
  bool has_branched() const { return has_branched_; }
  Footprint& memory() { return effects_->memory; }
  /// Throws if `x` is on another device and the work did not make it, since no replay reaches it.
  void expect_within_reach(std::string_view action, const Tensor& x) const;

 private:
  static inline thread_local Capture* open_ = nullptr;

  Leaf& meet(const Tensor& leaf);

  StreamPtr outer_;
  Effects* effects_;
  int branches_ = 0;
  bool has_branched_ = false;
  uint64_t id_;
};

/// Tells the calling thread's capture, if there is one, of new memory.
void note_made(const std::shared_ptr<Storage>& storage);

/// Throws if kernels on `device` are being captured. `remedy` ends the message.
void refuse_capture(Device device, std::string_view action, std::string_view remedy);

}  // namespace troupe
