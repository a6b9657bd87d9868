#include "troupe/pipeline/skip.hpp"

#include <algorithm>
#include <utility>

namespace troupe {
namespace {

thread_local SkipTracker* innermost = nullptr;

SkipTracker& tracker(std::string_view operation) {
  if (innermost == nullptr) {
    throw Error("{}: only a layer that a Pipe, a Chain or a SkipTracker runs may call it",
                operation);
  }
  return *innermost;
}

/// Removes `name` from `due`, and returns the name with its namespace.
std::string claim(std::string_view operation, std::vector<std::string>& due,
                  const std::string& name) {
  const auto found = std::ranges::find_if(due, [&](const std::string& declared) {
    return declared == name || declared.ends_with("/" + name);
  });
  if (found == due.end()) {
    throw Error("{}: the layer did not declare '{}', or uses it twice", operation, name);
  }
  std::string full = std::move(*found);
  due.erase(found);
  return full;
}

}  // namespace

void stash(const std::string& name, const Tensor& tensor) {
  SkipTracker& current = tracker("stash");
  current.put(claim("stash", current.due_.stashes, name), tensor);
}

Tensor pop(const std::string& name) {
  SkipTracker& current = tracker("pop");
  return current.take(claim("pop", current.due_.pops, name));
}

SkipTracker::SkipTracker() : outer_(std::exchange(innermost, this)) {}
SkipTracker::~SkipTracker() { innermost = outer_; }

void SkipTracker::put(const std::string& name, const Tensor& tensor) {
  if (!tensors_.emplace(name, tensor).second) throw Error("stash: '{}' is stashed already", name);
}

Tensor SkipTracker::take(const std::string& name) {
  auto entry = tensors_.extract(name);
  if (!entry) throw Error("pop: nothing was stashed as '{}'", name);
  return std::move(entry.mapped());
}

void SkipTracker::begin(const Skips& declared) { due_ = declared; }

void SkipTracker::end() {
  const Skips left = std::exchange(due_, {});
  if (!left.stashes.empty())
    throw Error("the layer did not stash '{}' as declared", left.stashes[0]);
  if (!left.pops.empty()) throw Error("the layer did not pop '{}' as declared", left.pops[0]);
}

}  // namespace troupe
