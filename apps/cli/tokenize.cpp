#include <fmt/ranges.h>

#include "commands.hpp"
#include "inputs.hpp"
#include "progress.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::cli {
namespace {

struct TokenizeFlags {
  std::string model;
  std::filesystem::path data, out;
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

void check_output(const TokenizeFlags& flags) {
  if (!lm::Tokens::holds_ids(flags.out)) {
    throw InputError("--out {} must end in .bin, to be read as token ids", flags.out.string());
  }
  if (flags.labels) throw InputError("a .bin file cannot hold labels; give --labels or --out");
  if (is_within(flags.out, flags.data)) {
    throw InputError("--out {} would be part of --data {}; choose another --out",
                     flags.out.string(), flags.data.string());
  }
  std::error_code ignored;
  expect_writable(flags.out);
  if (!flags.overwrite && exists(flags.out, ignored)) {
    throw InputError("{} exists; choose another --out, or pass --overwrite", flags.out.string());
  }
}

void tokenize(const TokenizeFlags& flags) {
  require_flag(!flags.data.empty(), "tokenize", "--data");
  if (!flags.out.empty()) check_output(flags);
  const auto model = flags.model.empty()
                         ? lm::TokenizerFolder()
                         : lm::TokenizerFolder::open(flags.model, lm::Hub::from_environment());
  const auto corpus = lm::Corpus::read(flags.data, model.vocabulary, [&] { return model.format; });
  const auto tokens =
      lm::Tokens::join(corpus.name, {corpus.stream, flags.labels ? corpus.labels : corpus.ids});
  if (flags.out.empty()) {
    print_ids(tokens);
    return;
  }
  AtomicFile file(flags.out);
  write_ids(tokens, lm::Tokens::id_bytes(model.vocabulary), file);
  say(fmt::format("wrote {} tokens to {}", tokens.size(), printable(flags.out.string())));
  if (!corpus.exchanges.empty()) {
    say("a .bin file does not tell prompts from answers, so training on it would learn both");
  }
  if (flags.json) fmt::print("{{\"tokens\":{}}}\n", tokens.size());
}

}  // namespace

void add_tokenize(Program& program) {
  const auto flags = std::make_shared<TokenizeFlags>();
  Command command = program.command("tokenize", "Print or save the token ids that train would see");
  add_model_option(command, flags->model);
  add_data_option(command, flags->data);
  command.option("--out", flags->out, "A .bin file for the ids (default: print a JSON list)");
  command.flag("--overwrite", flags->overwrite, "Replace an earlier file at --out");
  command.flag("--labels", flags->labels, "Print -100 for each token that the loss leaves out");
  command.flag("--json", flags->json, "With --out, print the count as a JSON line");
  command.example("--model my-model --data book.txt --out book.bin");
  command.action([flags] { tokenize(*flags); });
}

}  // namespace troupe::cli
