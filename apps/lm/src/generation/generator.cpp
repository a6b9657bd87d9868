#include "troupe/lm/generator.hpp"

#include "generation/scheduler.hpp"
#include "settings/family.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/paged_attention.hpp"

namespace troupe::lm {
namespace {

SequenceScheduler::Limits limits_for(const ModelConfig& config, const GeneratorOptions& options) {
  if (options.sequences < 1) {
    throw InputError("a generator cannot run {} sequences; use at least 1", options.sequences);
  }
  SequenceScheduler::Limits limits{.sequences = options.sequences,
                                   .positions = config.positions,
                                   .short_context = config.short_context()};
  int64_t page_bytes = 0;
  for (const BlockSpec& block : architecture_of(config).blocks) {
    const AttentionSpec& attention = block.attention;
    if (attention.delta_net) {
      limits.shares_prefixes = false;
    } else {
      page_bytes +=
          2 * page_tokens * attention.key_value_heads * attention.head_width * size_of(DType::f32);
    }
  }
  const int64_t bytes =
      options.cache_bytes.value_or(std::min(available_memory() / 4, int64_t{4} << 30));
  const int64_t context_pages = (config.positions + page_tokens - 1) / page_tokens;
  // The running sequences and the recent ones can fill no more than this.
  limits.pages =
      std::min(bytes / std::max<int64_t>(page_bytes, 1), 2 * options.sequences * context_pages);
  if (!options.cache_bytes) limits.pages_alone = context_pages;
  if (limits.context() < 1) {
    throw InputError("a cache of {} bytes is too small; this model needs {} for every {} tokens",
                     bytes, page_bytes, page_tokens);
  }
  return limits;
}

}  // namespace

struct Generator::State {
  Pipe* pipe;
  int64_t vocabulary;
  SequenceScheduler::Limits limits;
  SequenceScheduler scheduler{limits};
  uint64_t session = 0;
  int losses = 0;  // Of the cache, since the last token.

  std::vector<Batch> next_inputs() {
    const int64_t stages = std::ranges::max(pipe->plan().placement) + 1;
    std::vector<Batch> inputs;
    while (const auto pass = scheduler.next_pass(stages)) {
      inputs.push_back({tensor(pass->ids, {1, -1}), encode(pass->group).body});
    }
    return inputs;
  }

  /// Empty if the cache was lost.
  std::optional<Ids> next_tokens() try {
    const std::optional<Batch> output = pipe->predict_cached(next_inputs(), session);
    if (!output) {
      scheduler.forget_cache();
      return std::nullopt;
    }
    Ids tokens;
    std::ranges::transform(*output, std::back_inserter(tokens), &Value::integer);
    return tokens;
  } catch (...) {
    scheduler.forget_cache();
    throw;
  }
};

Generator::Generator(Pipe& pipe, const ModelConfig& config, const GeneratorOptions& options)
    : state_(new State{&pipe, config.vocabulary, limits_for(config, options)}) {}

Generator::~Generator() = default;

int64_t Generator::context() const { return state_->limits.context(); }

void Generator::check(const Request& request) const {
  const SequenceScheduler::Limits& limits = state_->limits;
  if (request.prompt.empty()) throw InputError("the prompt is empty");
  if (request.max_tokens < 0)
    throw InputError("max_tokens is {}; use 0 or more", request.max_tokens);
  if (request.sliding_context < 0 || request.sliding_context > limits.positions) {
    throw InputError("the sliding context is {} tokens, and the model takes at most {}",
                     request.sliding_context, limits.positions);
  }
  int64_t seen = std::ssize(request.prompt);
  if (request.sliding_context > 0) seen = std::min(seen, request.sliding_context);
  if (seen > context()) {
    throw InputError("the prompt has {} tokens, and the {} takes at most {}", request.prompt.size(),
                     context() < limits.positions ? "cache" : "model", context());
  }
  for (const int64_t id : request.prompt) {
    if (id >= 0 && id < state_->vocabulary) continue;
    throw InputError("the prompt has the id {}, which is outside the model's vocabulary of {}", id,
                     state_->vocabulary);
  }
  request.sampling.check(state_->vocabulary);
}

uint64_t Generator::add(Request request) {
  check(request);
  return state_->scheduler.add(std::move(request));
}

void Generator::cancel(uint64_t sequence) { state_->scheduler.cancel(sequence); }
bool Generator::is_idle() const { return state_->scheduler.is_idle(); }

std::vector<Update> Generator::step() {
  // A pass that kills its node would otherwise be repeated for ever.
  constexpr int most_losses = 8;
  SequenceScheduler& scheduler = state_->scheduler;
  if (auto updates = scheduler.take_empty_texts(); !updates.empty() || is_idle()) return updates;
  while (true) {
    if (const std::optional<Ids> tokens = state_->next_tokens()) {
      if (!tokens->empty()) state_->losses = 0;
      return scheduler.receive(*tokens);
    }
    if (++state_->losses < most_losses) continue;
    state_->losses = 0;
    throw StageError("the stages have lost their cache {} times without drawing a token",
                     most_losses);
  }
}

std::vector<Ids> Generator::generate(const std::vector<Request>& requests) {
  if (!is_idle()) throw Error("generate: other sequences are unfinished; use add and step");
  for (const Request& request : requests) check(request);
  std::map<uint64_t, Ids> texts;
  for (const Request& request : requests) texts.emplace(add(request), Ids());
  try {
    while (!is_idle()) {
      for (const Update& update : step()) {
        if (update.finish == Finish::not_finite) throw Error("the model's logits are not finite");
        if (update.token) texts.at(update.sequence).push_back(*update.token);
      }
    }
  } catch (...) {
    for (const auto& [sequence, ids] : texts) cancel(sequence);
    throw;
  }
  std::vector<Ids> results;
  results.reserve(texts.size());
  for (auto& [sequence, ids] : texts) results.push_back(std::move(ids));
  return results;
}

PipeOptions for_generating(PipeOptions options, const ModelConfig& config) {
  constexpr int64_t sequences = 8;
  constexpr int64_t usual_length = 64;
  options.costs =
      training_costs(config, {sequences, sequences, sequences * usual_length}, 1, options.weights);
  options.frozen = {"*"};
  options.schedule = schedules::gpipe;
  return options;
}

}  // namespace troupe::lm
