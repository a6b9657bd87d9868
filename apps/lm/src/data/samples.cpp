// Cutting a corpus into samples.

#include "troupe/lm/samples.hpp"

#include <algorithm>

#include "data/spool.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

Samples::Samples(Corpus corpus, SampleLengths lengths, std::optional<StopAfter> stop)
    : corpus_(std::move(corpus)),
      lengths_(lengths),
      stop_(stop),
      stream_(corpus_.stream, lengths.text) {
  if (const int64_t tokens = stream_.size() * lengths.text; tokens > 0) {
    total_ = {tokens, tokens, tokens * lengths.text};
    longest_ = lengths.text;
  }
  Spool spans;
  const auto add = [&](const RecordSpan& span) {
    spans.append(std::as_bytes(std::span(&span, 1)));
    total_ += Workload::of_sample(span.needed, span.learned);
    longest_ = std::max<int64_t>(longest_, span.needed);
  };
  const auto limit = static_cast<int32_t>(std::min<int64_t>(lengths.record, INT32_MAX - 1));
  corpus_.records.for_each([&](const RecordSpan& record) {
    if (record.needed <= limit) {
      add(record);
    } else if (record.is_text != 0) {
      for (int32_t done = 0; done < record.needed; done += limit) {
        const int32_t count = std::min(limit, record.needed - done);
        add({record.start + done, count + 1, count, count, 1});
      }
    } else if (const RecordSpan rest = shortened(record); rest.learned > 0) {
      add(rest);
      ++cut_;
    } else {
      ++left_out_;
    }
  });
  spans_ = RecordIndex(spans.finish());
}

RecordSpan Samples::shortened(RecordSpan record) const {
  record.learned = record.needed = 0;
  const Tensor targets = corpus_.labels.read(record.start + 1, lengths_.record);
  for (int32_t count = 0; const int64_t target : targets.to_vector<int64_t>()) {
    ++count;
    if (target == ignore_index) continue;
    ++record.learned;
    record.needed = count;
  }
  return record;
}

bool Samples::ends_with_stop(const RecordSpan& span) const {
  return stop_ && span.needed < lengths_.record &&
         corpus_.labels.read(span.start + span.needed, 1).item<int64_t>() == stop_->turn_end;
}

Example Samples::get(int64_t index) const {
  if (index < stream_.size()) return stream_.get(index);
  const RecordSpan span = spans_[index - stream_.size()];
  const Tensor targets = corpus_.labels.read(span.start + 1, span.needed);
  if (!ends_with_stop(span)) return {corpus_.ids.read(span.start, span.needed), targets};
  return {corpus_.ids.read(span.start, span.needed + 1),
          cat({targets, full({1}, stop_->stop, DType::i64)})};
}

Workload Samples::work(int64_t index) const {
  if (index < stream_.size()) return Workload::of_sample(lengths_.text, lengths_.text);
  const RecordSpan span = spans_[index - stream_.size()];
  const int64_t more = ends_with_stop(span) ? 1 : 0;
  return Workload::of_sample(span.needed + more, span.learned + more);
}

}  // namespace troupe::lm
