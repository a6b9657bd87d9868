#include "run/save_flags.hpp"

namespace troupe::cli {
namespace {

DType parse_dtype(std::string_view text) {
  if (text == "fp32") return DType::f32;  // As --precision spells it.
  if (text == "fp16") return DType::f16;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    if (text == to_string(dtype)) return dtype;
  }
  throw InputError("'{}' is not f32, bf16 or f16", text);
}

int64_t parse_shard_size(std::string_view text) {
  const int64_t bytes = parse_size(text);
  if (bytes == 0) throw InputError("'{}' is not a size such as 500MB or 2GB", text);
  return bytes;
}

void for_each_flag(auto& flags, const auto& visit) {
  visit("save-dtype", flags.dtype);
  visit("max-shard-size", flags.shard_size);
}

}  // namespace

void SaveFlags::add_to(Command& command) {
  command.option("--save-dtype", "TYPE",
                 "Save in f32 (the default, which loses nothing), bf16 or f16",
                 [this](const std::string& text) { parse_dtype(dtype = text); });
  command.option("--max-shard-size", "SIZE", "Save a larger model in several files (default: 5GB)",
                 [this](const std::string& text) { parse_shard_size(shard_size = text); });
}

lm::SaveOptions SaveFlags::options() const {
  lm::SaveOptions options;
  if (!dtype.empty()) options.dtype = parse_dtype(dtype);
  if (!shard_size.empty()) options.shard_bytes = parse_shard_size(shard_size);
  return options;
}

void SaveFlags::note_in(Facts& notes) const {
  for_each_flag(*this, [&](const char* name, const std::string& flag) {
    if (!flag.empty()) notes[name] = flag;
  });
}

void SaveFlags::inherit(const Facts& notes, std::string& settings) {
  for_each_flag(*this, [&](const char* name, std::string& flag) {
    if (!flag.empty() || !notes.contains(name)) return;
    flag = notes.at(name);
    settings += fmt::format("{} = \"{}\"\n", name, flag);
  });
}

}  // namespace troupe::cli
