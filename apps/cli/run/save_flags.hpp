#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "troupe/actors/program.hpp"
#include "troupe/lm/saving.hpp"
#include "troupe/pipeline/recovery.hpp"

namespace troupe::cli {

/// How `train` and `merge` write a model. Each flag is kept as its text, and is empty unless given.
struct SaveFlags {
  std::string dtype, shard_size;

  void add_to(Command& command);
  lm::SaveOptions options() const;

  /// Adds the flags to a checkpoint's notes.
  void note_in(Facts& notes) const;
  /// Takes each flag that was not given from those notes, and adds it to `settings` as TOML.
  void inherit(const Facts& notes, std::string& settings);
};

}  // namespace troupe::cli
