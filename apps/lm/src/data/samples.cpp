// Cutting a corpus into samples.

#include "troupe/lm/samples.hpp"

#include <algorithm>
#include <array>
#include <cmath>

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
  const auto add_pair = [&](const RecordSpan& chosen, const RecordSpan& rejected) {
    std::array answers{chosen, rejected};
    for (RecordSpan& answer : answers) answer = answer.needed > limit ? shortened(answer) : answer;
    if (answers[0].learned == 0 || answers[1].learned == 0) {
      ++left_out_;
      return;
    }
    std::ranges::for_each(answers, add);
    if (std::max(chosen.needed, rejected.needed) > limit) ++cut_;
  };
  RecordSpan previous;
  int64_t position = 0;
  corpus_.records.for_each([&](const RecordSpan& record) {
    if (has_pairs()) {
      if (position++ % 2 == 1) add_pair(previous, record);
      previous = record;
    } else if (record.needed <= limit) {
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
  if (has_pairs()) reference_.resize(spans_.size() / 2, NAN);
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
  return read(spans_[(index - stream_.size()) * spans_per_sample()]);
}

PreferencePair Samples::pair(int64_t index) const {
  return {read(spans_[2 * index]), read(spans_[2 * index + 1]), reference_.at(index)};
}

Example Samples::read(const RecordSpan& span) const {
  const Tensor targets = corpus_.labels.read(span.start + 1, span.needed);
  if (!ends_with_stop(span)) return {corpus_.ids.read(span.start, span.needed), targets};
  return {corpus_.ids.read(span.start, span.needed + 1),
          cat({targets, full({1}, stop_->stop, DType::i64)})};
}

Workload Samples::work(int64_t index) const {
  if (index < stream_.size()) return Workload::of_sample(lengths_.text, lengths_.text);
  Workload work;
  spans_.slice((index - stream_.size()) * spans_per_sample(), spans_per_sample())
      .for_each([&](const RecordSpan& span) {
        const int64_t more = ends_with_stop(span) ? 1 : 0;
        work += Workload::of_sample(span.needed + more, span.learned + more);
      });
  return work;
}

}  // namespace troupe::lm
