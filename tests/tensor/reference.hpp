#pragma once

// What PyTorch computed for these tests. make_ops.py and make_layers.py in tests/reference
// write the files.

#include <string>

#include "support/files.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {

inline const Weights& references() {
  static const Weights all = [] {
    Weights both = read_safetensors(source_dir() / "tests/reference/ops.safetensors");
    both.merge(read_safetensors(source_dir() / "tests/reference/layers.safetensors"));
    return both;
  }();
  return all;
}

inline Tensor reference(const std::string& name) {
  if (!references().contains(name)) {
    throw Error("there is no reference '{}'; run tests/reference/make_ops.py or make_layers.py",
                name);
  }
  return references().at(name).read();
}

/// The references whose names start with `prefix`, by the rest of their names.
inline Weights references_under(const std::string& prefix) {
  Weights found;
  for (const auto& [name, lazy] : references()) {
    if (name.starts_with(prefix)) found[name.substr(prefix.size())] = lazy;
  }
  return found;
}

}  // namespace troupe::test
