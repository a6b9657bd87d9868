#include "inputs.hpp"

#include <algorithm>

#include "embedded_text.hpp"
#include "progress.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::cli {

void require_flag(bool given, std::string_view command, std::string_view flag) {
  if (!given) throw InputError("{} needs {}; --help describes it", command, flag);
}

lm::ModelFolder open_model(const std::string& name) {
  return name.empty() ? lm::ModelFolder()
                      : lm::ModelFolder::open(name, lm::Hub::from_environment());
}

lm::TextFormat read_text_format(const lm::ModelFolder& model) {
  // A model for bytes may have some special tokens too, or a padded vocabulary.
  constexpr int64_t largest_for_bytes = 1024;
  lm::TextFormat format = model.text_format();
  if (!model.weights.empty() && !model.has_tokenizer() &&
      model.config.vocabulary > largest_for_bytes) {
    say(
        fmt::format("the model has a vocabulary of {} but no tokenizer.json, so text is read as "
                    "bytes; add the tokenizer that it was trained with",
                    model.config.vocabulary));
  }
  return format;
}

lm::Corpus read_corpus(const std::filesystem::path& path, const lm::ModelFolder& model) {
  const int64_t vocabulary = model.config.vocabulary;
  if (!path.empty())
    return lm::Corpus::read(path, vocabulary, [&] { return read_text_format(model); });
  return lm::Corpus::of_text("the embedded text", embedded_text(), vocabulary,
                             read_text_format(model).tokenizer);
}

int64_t choose_length(std::optional<int64_t> seq, int64_t usual, const lm::ModelConfig& config,
                      const lm::Corpus& corpus) {
  constexpr int64_t longest_by_default = 1024;
  if (seq > config.positions) {
    throw InputError("--seq {} is longer than the model allows; use at most {}", *seq,
                     config.positions);
  }
  const int64_t needed = corpus.longest_exchange() - 1;
  const int64_t wanted = corpus.stream.size() > 0 || needed < 1 ? std::max(usual, needed) : needed;
  return seq.value_or(std::min({wanted, longest_by_default, config.positions}));
}

void report_overlong(const lm::Corpus& corpus, int64_t seq) {
  const auto [cut, left_out] = lm::count_overlong(corpus, seq);
  if (cut + left_out == 0) return;
  say(fmt::format(
      "{} of {} records are longer than --seq {}: {} cut short, and {} left out with nothing to "
      "learn; the longest needs --seq {}",
      cut + left_out, corpus.exchanges.size(), seq, cut, left_out, corpus.longest_exchange() - 1));
}

void warn_if_untrained(const lm::ModelFolder& model) {
  if (model.weights.empty()) say("the model has no saved weights, so they are random");
}

void warn_if_no_chat_template(const lm::ModelFolder& model) {
  const lm::TextFormat format = model.text_format();
  if (!format.chat_is_assumed) return;
  say(
      fmt::format("the model has no chat template, and none will be saved; other tools will need "
                  "one whose turns end in {}, and that token's id in eos_token_id",
                  format.required_chat().turn_end()));
}

bool is_within(const std::filesystem::path& path, const std::filesystem::path& place) {
  std::error_code ignored;
  const std::filesystem::path way = relative(absolute(path), absolute(place), ignored);
  return !way.empty() && *way.begin() != "..";
}

void prepare_output(const std::filesystem::path& out, bool overwrite,
                    const lm::ModelFolder& model) {
  if (std::error_code ignored;
      model.config.lora.rank > 0 && equivalent(out, model.origin, ignored)) {
    throw InputError("{} holds the adapter's base, which must stay; choose another --out",
                     out.string());
  }
  if (!overwrite && lm::ModelFolder::occupies(out)) {
    throw InputError("{} holds an earlier model; choose another --out, or pass --overwrite",
                     out.string());
  }
  std::error_code error;
  create_directories(out, error);
  if (error) throw InputError("cannot make the folder {}: {}", out.string(), error.message());
  expect_writable(out / "model.safetensors");
}

}  // namespace troupe::cli
