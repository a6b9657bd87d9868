#include <fmt/ranges.h>

#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "inputs/data_summary.hpp"
#include "inputs/inputs.hpp"
#include "troupe/tensor/file.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::cli {
namespace {

struct TokenizeFlags {
  std::string model;
  DataFlags data;
  std::filesystem::path out;
  bool show = false;
  bool labels = false;
  bool overwrite = false;
  bool json = false;
};

void each_piece(const lm::Tokens& tokens, const std::function<void(const lm::Ids&)>& take) {
  constexpr int64_t piece = 1 << 16;
  for (int64_t first = 0; first < tokens.size(); first += piece) {
    take(tokens.read(first, std::min(piece, tokens.size() - first)).to_vector<int64_t>());
  }
}

void print_ids(const lm::Tokens& tokens) {
  const char* separator = "";
  fmt::print("[");
  each_piece(tokens, [&](const lm::Ids& ids) {
    fmt::print("{}{}", std::exchange(separator, ", "), fmt::join(ids, ", "));
  });
  fmt::print("]\n");
}

void write_ids(const lm::Tokens& tokens, int64_t width, AtomicFile& file) {
  each_piece(tokens, [&](const lm::Ids& ids) {
    std::string bytes;
    for (const int64_t id : ids) {
      for (int64_t i = 0; i < width; ++i) bytes += static_cast<char>(id >> (8 * i));
    }
    file.write(bytes);
  });
  file.commit();
}

std::string with_learned_marked(const lm::Tokens& ids, const lm::Tokens& labels,
                                const lm::Tokenizer& tokenizer) {
  const lm::Ids all = ids.read(0, ids.size()).to_vector<int64_t>();
  lm::Detokenizer detokenizer(tokenizer);
  std::string text;
  bool is_learned = false;
  for (size_t i = 0; const int64_t label : labels.read(0, labels.size()).to_vector<int64_t>()) {
    if (is_learned != (label != ignore_index)) text += is_learned ? "]]" : "[[";
    is_learned = label != ignore_index;
    text += detokenizer.add(all[i++]);
  }
  return without_controls(text + detokenizer.finish() + (is_learned ? "]]" : ""));
}

void show_samples(const lm::Corpus& corpus, const lm::Tokenizer& tokenizer) {
  constexpr int64_t most_records = 3;
  constexpr int64_t most_text_tokens = 256;
  if (const int64_t count = std::min(corpus.stream.size(), most_text_tokens); count > 0) {
    const lm::Tokens start = corpus.stream.slice(0, count);
    fmt::print("--- the first {} of {} tokens of text\n{}\n", count, corpus.stream.size(),
               with_learned_marked(start, start, tokenizer));
  }
  for (int64_t i = 0; i < std::min(corpus.records.size(), most_records); ++i) {
    const lm::RecordSpan record = corpus.records[i];
    fmt::print("--- record {} of {}: {} tokens, {} learned\n{}\n", i + 1, corpus.records.size(),
               record.length, record.learned,
               with_learned_marked(corpus.ids.slice(record.start, record.length),
                                   corpus.labels.slice(record.start, record.length), tokenizer));
  }
}

void check_output(const TokenizeFlags& flags) {
  if (!lm::Tokens::holds_ids(flags.out)) {
    throw InputError("--out {} must end in .bin, to be read as token ids", flags.out.string());
  }
  if (flags.labels) throw InputError("a .bin file cannot hold labels; give --labels or --out");
  for (const std::filesystem::path& data : flags.data.paths) {
    if (!is_within(flags.out, data)) continue;
    throw InputError("--out {} would be part of --data {}; choose another --out",
                     flags.out.string(), data.string());
  }
  std::error_code ignored;
  expect_writable(flags.out);
  if (!flags.overwrite && exists(flags.out, ignored)) {
    throw InputError("{} exists; choose another --out, or pass --overwrite", flags.out.string());
  }
}

void tokenize(const TokenizeFlags& flags) {
  require_flag(!flags.data.paths.empty(), "tokenize", "--data");
  if (flags.show && (flags.labels || !flags.out.empty())) {
    throw InputError("--show prints text, so it goes with neither --labels nor --out");
  }
  if (!flags.out.empty()) check_output(flags);
  const auto model = flags.model.empty()
                         ? lm::TokenizerFolder()
                         : lm::TokenizerFolder::open(flags.model, lm::Hub::from_environment());
  const lm::TextFormat format = flags.data.applied_to(model.format);
  const auto corpus = lm::Corpus::read(flags.data.paths, flags.data.options(model.vocabulary, [&] {
    flags.data.check_tokenizer(model.lacks_tokenizer, model.vocabulary);
    return lm::TextFormat(format);
  }));
  for (const std::string& line :
       flags.show ? describe_corpus(corpus, format) : describe_remarks(corpus)) {
    say(printable(line));
  }
  for (const std::string& line : describe_omissions(corpus))
    say("train would refuse this: " + printable(line));
  if (flags.show) {
    show_samples(corpus, format.tokenizer);
    return;
  }
  const auto tokens =
      lm::Tokens::join(corpus.name, {corpus.stream, flags.labels ? corpus.labels : corpus.ids});
  if (flags.out.empty()) {
    print_ids(tokens);
    return;
  }
  AtomicFile file(flags.out);
  write_ids(tokens, lm::Tokens::id_bytes(model.vocabulary), file);
  say(fmt::format("wrote {} tokens to {}", tokens.size(), printable(flags.out.string())));
  if (corpus.summary.has(lm::RecordForm::completion) ||
      corpus.summary.has(lm::RecordForm::conversation)) {
    say("a .bin file does not tell prompts from answers, so training on it would learn both");
  }
  if (flags.json) fmt::print("{{\"tokens\":{}}}\n", tokens.size());
}

}  // namespace

void add_tokenize(Program& program) {
  const auto flags = std::make_shared<TokenizeFlags>();
  Command command = program.command("tokenize", "Print or save the token ids that train would see");
  add_model_option(command, flags->model);
  flags->data.add_to(command);
  command.flag("--show", flags->show,
               "Print the first samples as text, with what is learned in [[ ]]");
  command.option("--out", flags->out, "A .bin file for the ids (default: print a JSON list)");
  command.flag("--overwrite", flags->overwrite, "Replace an earlier file at --out");
  command.flag("--labels", flags->labels, "Print -100 for each token that the loss leaves out");
  command.flag("--json", flags->json, "With --out, print the count as a JSON line");
  command.example("--model my-model --data book.txt --out book.bin");
  command.action([flags] { tokenize(*flags); });
}

}  // namespace troupe::cli
