#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "troupe/lm/corpus.hpp"
#include "troupe/lm/dpo.hpp"
#include "troupe/lm/models.hpp"

namespace troupe::lm {

struct SampleLengths {
  int64_t text = 1;    ///< The length of each sample that is cut from the stream.
  int64_t record = 1;  ///< The greatest length of a sample that is made from a record.
};

/// Wherever a record's last answer ends in `turn_end`, the model also learns `stop` after it.
struct StopAfter {
  int64_t turn_end = 0;
  int64_t stop = 0;
};

/// The samples of a corpus: first those of its stream, as in `TokenDataset`, and then those of its
/// records, each of its own length. A text record that is too long makes several samples. Any other
/// record that is too long is truncated, or left out if that would cut off all its labels.
///
/// A preference pair is one sample, of which `get` gives the chosen answer.
class Samples final : public Dataset {
 public:
  Samples(Corpus corpus, SampleLengths lengths, std::optional<StopAfter> stop = {});

  int64_t size() const override { return stream_.size() + spans_.size() / spans_per_sample(); }
  /// Ids [length], and their targets.
  Example get(int64_t index) const override;

  bool has_pairs() const { return corpus_.has_pairs; }
  PreferencePair pair(int64_t index) const;
  /// Sets a pair's `reference_log_odds`, which are NaN until then.
  void set_reference(int64_t index, double odds) { reference_.at(index) = odds; }

  Workload work(int64_t index) const;
  const Workload& total_work() const { return total_; }
  int64_t longest() const { return longest_; }
  int64_t records_cut() const { return cut_; }
  int64_t records_left_out() const { return left_out_; }

 private:
  int64_t spans_per_sample() const { return has_pairs() ? 2 : 1; }
  Example read(const RecordSpan& span) const;
  bool ends_with_stop(const RecordSpan& span) const;
  /// What is left of `record` within the limit.
  RecordSpan shortened(RecordSpan record) const;

  Corpus corpus_;
  SampleLengths lengths_;
  std::optional<StopAfter> stop_;
  TokenDataset stream_;
  RecordIndex spans_;
  std::vector<double> reference_;  // By pair.
  Workload total_;
  int64_t longest_ = 0, cut_ = 0, left_out_ = 0;
};

/// Shares out samples among `count` microbatches, so that the sums of their `costs` are close. With
/// fewer samples than `count`, each gets its own microbatch. Returns each microbatch's indices into
/// `costs`.
std::vector<std::vector<size_t>> deal(const std::vector<double>& costs, int count);

/// `Samples` whose batches are dealt into packed microbatches, for `packed_loss` or, if they are
/// pairs, for `dpo_loss`. The dealing depends on the samples and the model, and never on the
/// stages. `samples` must outlive it.
class PackedSamples final : public Dataset {
 public:
  /// Uses at most `most` of the samples, evenly spread.
  PackedSamples(const Samples& samples, const ModelConfig& config, int microbatches,
                int64_t most = INT64_MAX);

  /// For pairs.
  void set_beta(double beta) { beta_ = beta; }

  int64_t size() const override { return size_; }
  Example get(int64_t index) const override { return samples_->get(source(index)); }
  Example collect(const std::vector<int64_t>& indices) const override;

  Workload work(const std::vector<int64_t>& indices) const;
  /// The work of each microbatch that `collect` makes.
  std::vector<Workload> dealt_work(const std::vector<int64_t>& indices) const;

 private:
  int64_t source(int64_t index) const;
  Example collect_pairs(const std::vector<int64_t>& indices) const;
  /// For each microbatch, positions in `indices`.
  std::vector<std::vector<size_t>> shares(const std::vector<int64_t>& indices) const;

  const Samples* samples_;
  ForwardCost cost_;
  int microbatches_;
  int64_t size_;
  double beta_ = 0.1;
};

}  // namespace troupe::lm
