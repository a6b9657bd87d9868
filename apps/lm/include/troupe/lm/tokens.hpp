#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/pipeline/data.hpp"

namespace troupe::lm {

/// A sequence of token ids, read a piece at a time and never held whole. Copies share the source.
/// Any thread may read it.
class Tokens {
 public:
  /// Fills `ids` from position `first` on. Several threads may call it at once.
  using Source = std::function<void(int64_t first, std::span<int64_t> ids)>;

  Tokens() = default;
  Tokens(std::string name, int64_t size, Source source)
      : name_(std::move(name)), source_(std::move(source)), size_(size) {}

  /// A file of little-endian ids: uint16, or uint32 where the vocabulary is over 65,536. Throws an
  /// `InputError` if it is truncated or has an id outside the vocabulary, for which it is read
  /// through once. `Corpus::read` takes text.
  static Tokens open(const std::filesystem::path& path, int64_t vocabulary);

  /// Concatenates `parts`.
  static Tokens join(std::string name, std::vector<Tokens> parts);

  /// Whether the name ends in .bin, in any case.
  static bool holds_ids(const std::filesystem::path& path);
  /// How many bytes an id takes in a .bin file.
  static int64_t id_bytes(int64_t vocabulary) { return vocabulary > 65536 ? 4 : 2; }

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }
  /// Throws a `ShapeError` for a range that is out of bounds.
  Tokens slice(int64_t first, int64_t count) const;
  /// The same range as i64 [count].
  Tensor read(int64_t first, int64_t count) const;

 private:
  std::string name_;
  Source source_;
  int64_t first_ = 0;
  int64_t size_ = 0;
};

/// Sample i is tokens i * length to i * length + length, both included: all but the last are its
/// input, and all but the first its target. `length` must be positive.
class TokenDataset final : public Dataset {
 public:
  TokenDataset(Tokens tokens, int64_t length) : tokens_(std::move(tokens)), length_(length) {}

  int64_t size() const override { return std::max<int64_t>(tokens_.size() - 1, 0) / length_; }
  Example get(int64_t index) const override;

 private:
  Tokens tokens_;
  int64_t length_;
};

}  // namespace troupe::lm
