#include <algorithm>

#include "troupe/lm/corpus.hpp"

namespace troupe::lm {
namespace {

constexpr int64_t span_bytes = sizeof(RecordSpan);

}  // namespace

RecordIndex::RecordIndex(std::shared_ptr<const InputFile> file)
    : file_(std::move(file)), size_(file_ ? file_->size() / span_bytes : 0) {}

RecordSpan RecordIndex::operator[](int64_t index) const {
  RecordSpan found;
  slice(index, 1).for_each([&](const RecordSpan& span) { found = span; });
  return found;
}

RecordIndex RecordIndex::slice(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || count > size_ - first) {
    throw ShapeError("there are {} records, so not {} from {}", size_, count, first);
  }
  RecordIndex part = *this;
  part.first_ += first;
  part.size_ = count;
  return part;
}

void RecordIndex::for_each(const std::function<void(const RecordSpan&)>& visit) const {
  constexpr int64_t at_once = 4096;
  for (int64_t done = 0; done < size_; done += at_once) {
    std::vector<RecordSpan> spans(std::min(at_once, size_ - done));
    file_->read((first_ + done) * span_bytes, std::as_writable_bytes(std::span(spans)));
    for (const RecordSpan& span : spans) visit(span);
  }
}

}  // namespace troupe::lm
