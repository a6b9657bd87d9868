#include "checkpoint/manifest.hpp"

#include <nlohmann/json.hpp>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {
namespace {

using Json = nlohmann::json;

constexpr auto format_name = "troupe checkpoint";

/// Of the compact form with sorted keys, so that white space may change.
std::string checksum_of(const Json& contents) { return Checksum().add(contents.dump()).text(); }

DType dtype_called(const std::string& name) {
  for (auto code = 0; code <= static_cast<int>(DType::q4); ++code) {
    if (to_string(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  throw Error("its manifest has the unknown type '{}'", name);
}

/// Printing a deep value would overflow the stack.
bool nests_within(const Json& json, int levels) {
  if (!json.is_structured()) return true;
  for (const Json& member : json) {
    if (levels == 0 || !nests_within(member, levels - 1)) return false;
  }
  return true;
}

const Json& checked_contents(const Json& file) {
  if (!file.is_object() || file.value("format", "") != format_name) {
    throw Error("its manifest is not that of a checkpoint");
  }
  const Json& contents = file.at("contents");
  if (!nests_within(contents, 16) || file.at("checksum") != checksum_of(contents)) {
    throw Error("its manifest does not match its checksum");
  }
  if (const int version = contents.at("version"); version > CheckpointManifest::version) {
    throw LaterFormat(
        "it has format version {}, and this Troupe reads up to version {}; use a later one",
        version, CheckpointManifest::version);
  }
  return contents;
}

/// A path may have any bytes.
Json as_utf8(const std::string& text) {
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

Json format_entries(const std::vector<CheckpointManifest::Entry>& entries) {
  Json tensors = Json::array();
  for (const auto& [item, checksum, shard] : entries) {
    tensors.push_back({{"name", item.name},
                       {"slot", item.slot},
                       {"dtype", to_string(item.dtype)},
                       {"shape", std::vector(item.shape.begin(), item.shape.end())},
                       {"updates", item.updates},
                       {"checksum", checksum}});
    if (!shard.empty()) tensors.back()["shard"] = shard;
  }
  return tensors;
}

std::vector<CheckpointManifest::Entry> parse_entries(const Json& tensors) {
  std::vector<CheckpointManifest::Entry> entries;
  entries.reserve(tensors.size());
  for (const Json& tensor : tensors) {
    entries.push_back(
        {{tensor.at("name"), tensor.at("slot"), dtype_called(tensor.at("dtype")),
          Shape(tensor.at("shape").get<std::vector<int64_t>>()), tensor.at("updates")},
         tensor.at("checksum"),
         tensor.value("shard", "")});
    if (entries.back().shard.find('/') != std::string::npos) {
      throw Error("its manifest names a shard in another folder");
    }
  }
  return entries;
}

}  // namespace

std::string entry_checksum(const LazyTensor& tensor) {
  Checksum checksum;
  for_each_piece(tensor, [&](const Tensor& piece) { checksum.add(piece); });
  return checksum.text();
}

std::string CheckpointManifest::text() const try {
  Json contents{{"version", version},
                {"steps", steps},
                {"identity", identity},
                {"loader", loader},
                {"notes", notes},
                {"rounding",
                 {{"microbatches", rounding.microbatches},
                  {"replicas", rounding.replicas},
                  {"precision", rounding.precision},
                  {"device", rounding.device}}},
                {"tensors", format_entries(entries)}};
  if (!sourced.empty()) {
    contents["source"] = {{"name", as_utf8(source)}, {"tensors", format_entries(sourced)}};
  }
  const Json file{
      {"format", format_name}, {"checksum", checksum_of(contents)}, {"contents", contents}};
  return file.dump(1) + "\n";
} catch (const Json::type_error&) {
  throw InputError("a checkpoint's tensor names, identity and notes must be UTF-8");
}

CheckpointManifest CheckpointManifest::parse(std::string_view text) try {
  const Json file = Json::parse(text, nullptr, false);
  const Json& contents = checked_contents(file);
  const Json& sums = contents.at("rounding");
  CheckpointManifest manifest{
      contents.at("steps"),
      contents.at("identity"),
      contents.at("loader"),
      contents.at("notes"),
      {sums.at("microbatches"), sums.at("replicas"), sums.at("precision"), sums.at("device")},
      parse_entries(contents.at("tensors"))};
  if (const auto source = contents.find("source"); source != contents.end()) {
    manifest.source = source->at("name");
    manifest.sourced = parse_entries(source->at("tensors"));
  }
  return manifest;
} catch (const Json::exception&) {
  throw Error("its manifest lacks a field, or has one of the wrong type");
}

}  // namespace troupe::pipeline
