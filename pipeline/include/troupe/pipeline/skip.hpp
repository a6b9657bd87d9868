#pragma once

// Skip connections. A layer stashes a tensor under a name and a later layer pops it, so the layers
// between need not carry it. In a pipeline it goes straight from the one stage to the other.

#include <map>
#include <string>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Call these in `forward`. An undefined tensor may be stashed, and pops as one.
void stash(const std::string& name, const Tensor& tensor);
Tensor pop(const std::string& name);

/// What a layer stashes and pops, each exactly once per call. A name may have a namespace:
/// declared as "level2/skip", it is "skip" to the layer's code and distinct from "level1/skip".
struct Skips {
  std::vector<std::string> stashes;
  std::vector<std::string> pops;
};

/// Holds the calling thread's stashed tensors until they are popped or its scope ends. Scopes nest,
/// and the innermost one counts. `Pipe` and `Chain` open their own.
class [[nodiscard]] SkipTracker {
 public:
  SkipTracker();
  SkipTracker(const SkipTracker&) = delete;
  SkipTracker& operator=(const SkipTracker&) = delete;
  ~SkipTracker();

  size_t size() const { return tensors_.size(); }

  /// Calls a layer's `forward`, and throws unless it stashes and pops just what it declared.
  template <class Forward>
  auto run(const Skips& declared, const Forward& forward) {
    begin(declared);
    auto result = forward();
    end();
    return result;
  }

  /// Troupe's own. By full name, on behalf of a layer that runs elsewhere.
  void put(const std::string& name, const Tensor& tensor);
  Tensor take(const std::string& name);

 private:
  friend void stash(const std::string& name, const Tensor& tensor);
  friend Tensor pop(const std::string& name);

  void begin(const Skips& declared);
  void end();

  SkipTracker* outer_;
  std::map<std::string, Tensor> tensors_;
  Skips due_;  // What the running layer has yet to do.
};

}  // namespace troupe
