#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/tensor/error.hpp"

namespace troupe {

/// Everything in every registry, as sorted entries like "model 'gpt2'". Two nodes link only if
/// theirs are equal, which shows that they run the same program.
std::vector<std::string> registered_names();

/// For `Registry`.
void announce_name(std::string_view kind, std::string_view name);

/// Things that nodes refer to by name, because code cannot be sent. Any thread may use it.
template <class T>
class Registry {
 public:
  explicit Registry(std::string kind) : kind_(std::move(kind)) {}

  void add(const std::string& name, T value) {
    add_built_in(name, std::move(value));
    announce_name(kind_, name);
  }

  /// For what the protocol's version stands for already. Nodes do not compare it, so it may be
  /// added at any time.
  void add_built_in(const std::string& name, T value) {
    const std::scoped_lock lock(mutex_);
    if (!entries_.emplace(name, std::move(value)).second) {
      throw Error("the {} '{}' is registered twice", kind_, name);
    }
  }

  /// Null if there is none.
  const T* find_if_any(const std::string& name) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(name);
    return found == entries_.end() ? nullptr : &found->second;
  }

  const T& find(const std::string& name) const {
    if (const T* found = find_if_any(name)) return *found;
    std::string known;
    for (const auto& [other, value] : entries()) known += (known.empty() ? "" : ", ") + other;
    throw InputError("no {} is registered as '{}'; there is: {}", kind_, name,
                     known.empty() ? "none" : known);
  }

  std::map<std::string, T> entries() const {
    const std::scoped_lock lock(mutex_);
    return entries_;
  }

 private:
  std::string kind_;
  mutable std::mutex mutex_;
  std::map<std::string, T> entries_;
};

}  // namespace troupe
