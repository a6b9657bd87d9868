#include "inputs/inputs.hpp"

#include <algorithm>

#include "console/progress.hpp"
#include "inputs/data_summary.hpp"
#include "inputs/embedded_text.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::cli {

void require_flag(bool given, std::string_view command, std::string_view flag) {
  if (!given) throw InputError("{} needs {}; --help describes it", command, flag);
}

lm::ModelFolder open_model(const std::string& name) {
  if (name.empty()) return {};
  lm::ModelFolder model = lm::ModelFolder::open(name, lm::Hub::from_environment());
  if (!model.base_location.empty() && exists(model.location / "config.json")) {
    say(printable(
        fmt::format("{} has an adapter, which applies to the weights of {}", name, model.origin)));
  }
  return model;
}

void set_quantization(lm::ModelConfig& config, lm::Quantization quantization) {
  config.quantization = quantization;
  if (quantization == lm::Quantization::none || config.width % quantization_block == 0) return;
  say(
      fmt::format("warning: --quantize leaves most weights as they are, since the model's width of "
                  "{} is no multiple of {}",
                  config.width, quantization_block));
}

lm::TextFormat read_text_format(const lm::ModelFolder& model, const ChatFlags& flags) {
  lm::TextFormat format = model.text_format();
  flags.check_tokenizer(model.lacks_tokenizer(), model.config.vocabulary);
  return flags.applied_to(std::move(format));
}

lm::Corpus DataReader::read(const std::vector<std::filesystem::path>& paths,
                            lm::DataOptions::Split split) {
  const auto options =
      flags_->options(model_->config.vocabulary, [this] { return format(); }, split);
  if (paths.empty()) return lm::Corpus::of_text("the embedded text", embedded_text(), options);
  lm::Corpus corpus = lm::Corpus::read(paths, options);
  if (const auto omissions = describe_omissions(corpus); !omissions.empty()) {
    throw InputError(omissions.front());
  }
  return corpus;
}

const lm::TextFormat& DataReader::format() {
  if (!format_) format_ = read_text_format(*model_, *flags_);
  return *format_;
}

lm::SampleLengths choose_lengths(std::optional<int64_t> seq, int64_t usual,
                                 const lm::ModelConfig& config) {
  if (seq > config.positions) {
    throw InputError("--seq {} is longer than the model allows; use at most {}", *seq,
                     config.positions);
  }
  return {seq.value_or(std::min(usual, config.positions)), seq.value_or(config.positions)};
}

void warn_if_untrained(const lm::ModelFolder& model) {
  if (model.weights.empty()) say("the model has no saved weights, so they are random");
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
