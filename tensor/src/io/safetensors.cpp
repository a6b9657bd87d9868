// The format: an 8-byte little-endian length, a JSON header of that length, and then the tensors'
// bytes, without gaps. The header maps each name to a dtype, a shape and a range of those bytes.

#include "troupe/tensor/safetensors.hpp"

#include <array>
#include <bit>

#include <nlohmann/json.hpp>

#include "troupe/tensor/file.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe {
namespace {

using Json = nlohmann::json;

constexpr int64_t length_bytes = 8;
constexpr std::string_view metadata_key = "__metadata__";
// In the order of DType.
constexpr std::array<std::string_view, 8> type_names{"BOOL", "U8",   "I32", "I64",
                                                     "F16",  "BF16", "F32", "F64"};

struct Entry {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  int64_t begin = 0;
  int64_t end = 0;
};

Dims parse_sizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    throw Error("its {} is not a list of sizes", key);
  }
  return Dims(list->get<std::vector<int64_t>>());
}

Entry parse_entry(const std::string& name, const Json& json) try {
  const auto type = json.find("dtype");
  if (type == json.end() || !type->is_string()) throw Error("it has no dtype");
  const auto* known = std::ranges::find(type_names, type->get<std::string>());
  if (known == type_names.end()) throw Error("its dtype {} is not supported", type->dump());
  const Dims offsets = parse_sizes(json, "data_offsets");
  if (offsets.size() != 2) throw Error("its data_offsets are not a pair");

  Entry entry{name, static_cast<DType>(known - type_names.begin()), parse_sizes(json, "shape"),
              offsets[0], offsets[1]};
  if (entry.end - entry.begin != entry.shape.product() * size_of(entry.dtype)) {
    throw Error("{}{} does not take {} bytes", entry.dtype, entry.shape, entry.end - entry.begin);
  }
  return entry;
} catch (const Error& error) {
  throw Error("the tensor '{}': {}", name, error.what());
}

/// Deep nesting would cost far more memory than its text. The parser's own callback could refuse it
/// too, but makes parsing quadratic in the number of tensors.
void check_depth(std::string_view json) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    if (c == '}' || c == ']') --depth;
    if ((c == '{' || c == '[') && ++depth > 3) throw Error("its header nests more than 3 deep");
  }
}

/// The entries in the order of their bytes, which they cover exactly.
std::vector<Entry> parse_header(const std::string& text) {
  check_depth(text);
  const Json header = Json::parse(text, nullptr, false);
  if (!header.is_object()) throw Error("its header is not a JSON object");

  std::vector<Entry> entries;
  for (const auto& [name, json] : header.items()) {
    if (name != metadata_key) entries.push_back(parse_entry(name, json));
  }
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  for (int64_t covered = 0; const Entry& entry : entries) {
    if (entry.begin != covered) {
      throw Error("the tensor '{}' overlaps another or leaves a gap", entry.name);
    }
    covered = entry.end;
  }
  return entries;
}

int64_t header_length(const InputFile& file) {
  const std::string start = file.read(0, std::min<int64_t>(file.size(), 32));
  if (start.starts_with("version https://git-lfs")) {
    throw Error("it is a Git LFS pointer; fetch the real file with 'git lfs pull'");
  }
  if (file.size() < length_bytes) throw Error("it is truncated, at {} bytes", file.size());
  uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (length > max_safetensors_header) {
    if (start.starts_with("PK\3\4") || start.starts_with('\x80')) throw Error("it is a pickle");
    throw Error("its header claims {} bytes, and the limit is {}", length, max_safetensors_header);
  }
  if (static_cast<int64_t>(length) > file.size() - length_bytes) {
    throw Error("it is truncated, inside its header");
  }
  return static_cast<int64_t>(length);
}

void check_name(const std::string& name) try {
  if (name == metadata_key) throw InputError("a tensor cannot be called {}", name);
  static_cast<void>(Json(name).dump());
} catch (const Json::type_error&) {
  throw InputError("the tensor name '{}' is not UTF-8", name);
}

void write_tensor(AtomicFile& file, const std::string& name, const LazyTensor& tensor) {
  const auto write = [&](const Tensor& piece) {
    const Tensor host = piece.to_host(tensor.dtype);
    file.write(std::span(host.raw_data(), host.bytes()));
  };
  for_each_piece(tensor, write, name);
}

}  // namespace

Weights read_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  try {
    const int64_t length = header_length(*file);
    const std::vector<Entry> entries = parse_header(file->read(length_bytes, length));
    const int64_t start = length_bytes + length;
    const int64_t present = file->size() - start;
    if (const int64_t needed = entries.empty() ? 0 : entries.back().end; needed != present) {
      throw Error("it is {}: its tensors take {} bytes, and it has {}",
                  needed > present ? "truncated" : "too long", needed, present);
    }
    Weights weights;
    for (const Entry& entry : entries) {
      weights[entry.name] = lazy_rows(entry.shape, entry.dtype, file, start + entry.begin);
    }
    return weights;
  } catch (const Error& error) {
    throw InputError("{} is not a valid safetensors file: {}", path.string(), error.what());
  }
}

void write_safetensors(const std::filesystem::path& path, const Weights& weights) {
  AtomicFile file(path);
  write_safetensors(file, weights);
  file.commit();
}

void write_safetensors(AtomicFile& file, const Weights& weights) {
  // Wide types go first, so that every tensor is aligned for readers that map the file.
  std::vector<const Weights::value_type*> order;
  for (const auto& named : weights) order.push_back(&named);
  std::ranges::sort(order, {}, [](auto* named) {
    return std::pair(-size_of(named->second.dtype), std::string_view(named->first));
  });

  Json header{{metadata_key, {{"format", "pt"}}}};  // `transformers` asks for this mark.
  int64_t end = 0;
  for (const auto* named : order) {
    const auto& [name, lazy] = *named;
    check_name(name);
    if (is_quantized(lazy.dtype)) {
      throw TypeError("safetensors has no type for '{}', which is {}; dequantize it first", name,
                      lazy.dtype);
    }
    const int64_t begin = std::exchange(end, end + lazy.shape.product() * size_of(lazy.dtype));
    header[name] = {{"dtype", type_names.at(static_cast<size_t>(lazy.dtype))},
                    {"shape", std::vector(lazy.shape.begin(), lazy.shape.end())},
                    {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.append(-text.size() % length_bytes, ' ');

  file.write(std::bit_cast<std::array<std::byte, length_bytes>>(uint64_t{text.size()}));
  file.write(text);
  for (const auto* named : order) write_tensor(file, named->first, named->second);
}

}  // namespace troupe
