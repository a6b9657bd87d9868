#include "troupe/lm/tokens.hpp"

#include <algorithm>

#include "text/text_file.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::lm {
namespace {

void widen(std::string_view bytes, std::span<int64_t> ids) {
  const size_t width = ids.empty() ? 0 : bytes.size() / ids.size();
  for (const char* byte = bytes.data(); int64_t& id : ids) {
    id = 0;
    for (size_t i = 0; i < width; ++i) id |= int64_t{static_cast<uint8_t>(*byte++)} << (8 * i);
  }
}

/// Throws for any id outside the vocabulary, now rather than hours into the training.
Tokens with_checked_ids(Tokens tokens, int64_t width, int64_t vocabulary) {
  constexpr int64_t piece = 1 << 16;
  const bool every_id_fits = vocabulary >= int64_t{1} << (8 * width);
  for (int64_t first = 0; !every_id_fits && first < tokens.size(); first += piece) {
    const Tensor tensor = tokens.read(first, std::min(piece, tokens.size() - first));
    const std::span ids(tensor.data<int64_t>(), tensor.numel());
    const auto bad = std::ranges::find_if(ids, [&](int64_t id) { return id >= vocabulary; });
    if (bad == ids.end()) continue;
    throw InputError("{}: token {} has the id {}, which is outside the model's vocabulary of {}",
                     tokens.name(), first + (bad - ids.begin()), *bad, vocabulary);
  }
  return tokens;
}

}  // namespace

bool Tokens::holds_ids(const std::filesystem::path& path) { return extension_of(path) == ".bin"; }

Tokens Tokens::open(const std::filesystem::path& path, int64_t vocabulary) {
  const auto file = std::make_shared<const InputFile>(path);
  // Only signatures of four bytes or more, since a shorter one could well be the first id.
  refuse_other_formats(*file, 4);
  const int64_t width = id_bytes(vocabulary);
  if (file->size() % width != 0) {
    throw InputError("{} is truncated: its {} bytes are no whole number of {}-byte token ids",
                     path.string(), file->size(), width);
  }
  const auto source = [file, width](int64_t first, std::span<int64_t> ids) {
    widen(file->read(first * width, std::ssize(ids) * width), ids);
  };
  return with_checked_ids({path.string(), file->size() / width, source}, width, vocabulary);
}

Tokens Tokens::join(std::string name, std::vector<Tokens> parts) {
  std::vector<int64_t> starts{0};
  for (const Tokens& part : parts) starts.push_back(starts.back() + part.size());
  const int64_t size = starts.back();
  const auto shared = std::make_shared<const std::vector<Tokens>>(std::move(parts));
  return {std::move(name), size, [starts, shared](int64_t first, std::span<int64_t> ids) {
            for (int64_t count = 0; !ids.empty(); first += count, ids = ids.subspan(count)) {
              const auto index = std::ranges::upper_bound(starts, first) - starts.begin() - 1;
              const Tokens& part = (*shared)[index];
              count = std::min(std::ssize(ids), starts[index + 1] - first);
              part.source_(part.first_ + first - starts[index], ids.first(count));
            }
          }};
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
  const int64_t position = slice(first, count).first_;
  const Tensor ids = empty({count}, DType::i64);
  if (count > 0) source_(position, std::span(ids.data<int64_t>(), count));
  return ids;
}

Example TokenDataset::get(int64_t index) const {
  const Tensor ids = tokens_.read(index * length_, length_ + 1);
  return {ids.slice(0, 0, -1), ids.slice(0, 1)};
}

}  // namespace troupe::lm
