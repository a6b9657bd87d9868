#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "troupe/lm/config.hpp"
#include "troupe/lm/sampling.hpp"
#include "troupe/lm/tokenizer.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::lm {

/// One text to draw.
struct Request {
  Ids prompt;
  int64_t max_tokens = 100;
  Sampling sampling;
  Ids stops;  ///< Drawing ends at any of these tokens, which is then the last.
  /// If not 0, the model sees only this many of the latest tokens, and each token past them takes a
  /// pass over all of those. Otherwise the text ends at the model's last position.
  int64_t sliding_context = 0;

  TROUPE_FIELDS(prompt, max_tokens, sampling, stops, sliding_context)
};

enum class Finish : uint8_t {
  not_yet,
  stop,        ///< At one of the request's `stops`.
  length,      ///< After `max_tokens`, or where the context or the cache is full.
  not_finite,  ///< The model's logits are not.
};

/// News of one sequence.
struct Update {
  uint64_t sequence = 0;
  std::optional<int64_t> token;
  Finish finish = Finish::not_yet;
  int64_t reused = 0;  ///< How many of the prompt's tokens were in the cache already.
};

struct GeneratorOptions {
  int64_t sequences = 16;  ///< The most that run at once. Later ones wait, in order.
  /// The most memory for keys and values, on all the stages together. By default that is a quarter
  /// of this machine's free memory and at most 4 GiB, which only a sequence that runs alone
  /// exceeds.
  std::optional<int64_t> cache_bytes;
};

/// Draws many texts at once from a language model's pipe. Sequences join and leave between passes,
/// and there is a group of them in flight for each stage. They reuse the cached prefixes of running
/// and recent sequences.
///
/// On CPUs, a sequence's tokens depend only on its request and the model: not on its neighbours,
/// the options or the split. When a node is lost, the cache is rebuilt and the texts go on
/// unchanged. The pipe may train or load weights between two calls, which empties the cache too.
///
/// One thread at a time may use a generator and its pipe, which must outlive it.
class Generator {
 public:
  Generator(Pipe& pipe, const ModelConfig& config, const GeneratorOptions& options = {});
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  /// Draws all the texts, and returns their tokens. No other sequence may be unfinished. Throws an
  /// `Error` if the logits are not finite.
  std::vector<Ids> generate(const std::vector<Request>& requests);

  /// Returns the new sequence's number. Throws what `check` does.
  uint64_t add(Request request);
  /// Does nothing if the sequence has finished.
  void cancel(uint64_t sequence);
  /// Whether all sequences have finished.
  bool is_idle() const;
  /// Waits for the next group to come back, and returns its news. After a `StageError` the
  /// sequences are as they were, and may be cancelled or tried again.
  std::vector<Update> step();

  // Any thread may call these two.

  /// Throws an `InputError` for a prompt that is empty, too long or outside the vocabulary, and for
  /// bad settings.
  void check(const Request& request) const;
  /// The most tokens that a sequence can see: the model's positions, or fewer in a small cache.
  int64_t context() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// For a pipe that only generates: all is frozen, each stage has one run of layers, and the cuts
/// are for passes of a few tokens.
PipeOptions for_generating(PipeOptions options, const ModelConfig& config);

}  // namespace troupe::lm
