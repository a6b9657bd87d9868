#include "troupe/lm/tokens.hpp"

#include <algorithm>
#include <cctype>

#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::lm {
namespace {

std::string extension_of(const std::filesystem::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

}  // namespace

bool Tokens::holds_ids(const std::filesystem::path& path) { return extension_of(path) == ".bin"; }

Tokens Tokens::open(const std::filesystem::path& path, int64_t vocabulary) {
  const auto file = std::make_shared<const InputFile>(path);
  if (extension_of(path) == ".jsonl") {
    throw InputError("{}: JSON Lines is not supported; give text, or token ids as .bin",
                     path.string());
  }
  const int64_t id_bytes = vocabulary > 65536 ? 4 : 2;
  return {path.string(),
          [file](int64_t position, std::span<std::byte> into) { file->read(position, into); },
          file->size(), holds_ids(path) ? id_bytes : 1, vocabulary};
}

Tokens Tokens::of_text(std::string name, std::string_view text, int64_t vocabulary) {
  const auto source = [text](int64_t position, std::span<std::byte> into) {
    std::ranges::copy(std::as_bytes(std::span(text)).subspan(position, into.size()), into.begin());
  };
  return {std::move(name), source, std::ssize(text), 1, vocabulary};
}

Tokens::Tokens(std::string name, Source source, int64_t bytes, int64_t width, int64_t vocabulary)
    : name_(std::move(name)), source_(std::move(source)), width_(width), size_(bytes / width) {
  if (bytes % width != 0) {
    throw InputError("{} is truncated: its {} bytes are no whole number of {}-byte token ids",
                     name_, bytes, width);
  }
  // Better now than hours into the training.
  constexpr int64_t piece = 1 << 16;
  const bool every_id_fits = vocabulary >= int64_t{1} << (8 * width);
  for (int64_t first = 0; !every_id_fits && first < size_; first += piece) {
    const Tensor tensor = read(first, std::min(piece, size_ - first));
    const std::span ids(tensor.data<int64_t>(), tensor.numel());
    const auto bad = std::ranges::find_if(ids, [&](int64_t id) { return id >= vocabulary; });
    if (bad == ids.end()) continue;
    throw InputError("{}: token {} has the id {}, which is outside the model's vocabulary of {}",
                     name_, first + (bad - ids.begin()), *bad, vocabulary);
  }
}

Tokens Tokens::slice(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || count > size_ - first) {
    throw ShapeError("{} has {} tokens, so not {} from {}", name_, size_, count, first);
  }
  Tokens part = *this;
  part.first_ += first;
  part.size_ = count;
  return part;
}

Tensor Tokens::read(int64_t first, int64_t count) const {
  const int64_t position = slice(first, count).first_ * width_;
  std::vector<std::byte> bytes(count * width_);
  source_(position, bytes);
  const Tensor ids = empty({count}, DType::i64);
  const auto* byte = bytes.data();
  for (int64_t& id : std::span(ids.data<int64_t>(), count)) {
    id = 0;
    for (int64_t i = 0; i < width_; ++i) id |= std::to_integer<int64_t>(*byte++) << (8 * i);
  }
  return ids;
}

Example TokenDataset::get(int64_t index) const {
  const Tensor ids = tokens_.read(index * length_, length_ + 1);
  return {ids.slice(0, 0, -1), ids.slice(0, 1)};
}

}  // namespace troupe::lm
