#pragma once

// Troupe's own: not part of the compatibility promise.

#include <map>
#include <memory>

#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Copies in bf16 of f32 weights, so that a weight is rounded once for each update, and not for
/// each product. A weight gets its copy at its first product. The copy then stays at its address,
/// where captured graphs find it.
class RoundedWeights {
 public:
  /// Brings the copies up to date, and lets products on the calling thread use them until the scope
  /// ends.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(RoundedWeights& weights);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    RoundedWeights* outer_;
  };

  /// The copies are made and used on `stream` alone, which must be current in every scope.
  RoundedWeights(Tensors weights, StreamPtr stream)
      : weights_(std::move(weights)), stream_(std::move(stream)) {}

  /// The copy of `weight`, which may be any view of one. Undefined if the calling thread has none.
  static Tensor find(const Tensor& weight);

 private:
  struct Copy {
    Tensor rounded;  // Of the whole storage.
    uint64_t version = 0;
  };

  const Copy* copy_of(const std::shared_ptr<Storage>& storage);

  Tensors weights_;
  StreamPtr stream_;
  std::map<std::weak_ptr<Storage>, Copy, std::owner_less<>> copies_;
};

}  // namespace troupe
