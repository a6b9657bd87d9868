#include "run/checkpoints.hpp"

#include <charconv>

#include "console/progress.hpp"
#include "inputs/inputs.hpp"
#include "run/model_source.hpp"
#include "run/run_folder.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/tensor/checksum.hpp"

namespace troupe::cli {
namespace {

std::filesystem::path checkpoint_folder(const TrainFlags& flags) {
  return flags.out / checkpoints_folder;
}

/// Raise this with any change of a default, and note the earlier default in
/// `note_earlier_defaults`.
constexpr auto defaults_version = "2";

constexpr auto first_adapter = "the adapter in --model";

/// Whether the run is from the first release, which had other defaults and noted no version.
bool predates_packing(const CheckpointSummary& saved) { return !saved.notes.contains("defaults"); }

std::string describe_data(const lm::Corpus& corpus) {
  constexpr int64_t piece = 1 << 18;
  Checksum checksum;
  for (const lm::Tokens& tokens : {corpus.stream, corpus.ids, corpus.labels}) {
    for (int64_t first = 0; first < tokens.size(); first += piece) {
      checksum.add(tokens.read(first, std::min(piece, tokens.size() - first)));
    }
  }
  return fmt::format("{} tokens with checksum {}", corpus.tokens(), checksum.text());
}

std::string describe_adapter(const lm::ModelFolder& model) {
  if (model.base_location.empty()) return "none";
  Weights adapter = model.weights;
  std::erase_if(adapter, [&](const auto& named) { return !model.config.lora.holds(named.first); });
  return describe_weights(adapter);
}

std::string describe_lengths(const TrainingData& data) {
  const lm::SampleLengths& lengths = data.lengths;
  if (data.all.stream.size() == 0) return fmt::to_string(lengths.record);
  if (data.all.records.size() == 0 || lengths.text == lengths.record)
    return fmt::to_string(lengths.text);
  return fmt::format("{} for text and {} for records", lengths.text, lengths.record);
}

Facts identity_of(const TrainFlags& flags, const Recipe& recipe) {
  Facts facts{{"loss", "cross_entropy"},
              {"--batch", fmt::to_string(recipe.batch)},
              {"--data", describe_data(recipe.data.all)},
              {"--frozen-tokens", fmt::to_string(flags.frozen_tokens)},
              {"--no-shuffle", fmt::to_string(flags.no_shuffle)},
              {"--quantize", std::string(to_string(flags.quantization))},
              {"--seed", fmt::to_string(flags.seed)},
              {"--seq", describe_lengths(recipe.data)},
              {"--val-fraction", fmt::to_string(flags.val_fraction)}};
  if (recipe.data.all.has_pairs) {
    facts["loss"] = lm::dpo_loss;
    facts["--dpo-beta"] = fmt::to_string(recipe.dpo_beta);
  }
  if (recipe.model.config.lora.rank > 0) facts[first_adapter] = describe_adapter(recipe.model);
  if (const lm::ChatTemplate& chat = recipe.data.format.chat; recipe.data.has_conversations()) {
    // A template's file may move, and the data's checksum already covers the text that it renders.
    const std::string given = std::filesystem::exists(chat.name) ? "a file" : chat.name;
    facts["--chat-template"] = chat.is_own ? "the model's own" : given;
  }
  return facts;
}

/// A checkpoint has a checksum of the data's tokens, and some records get different tokens now than
/// in the first release. For such a checkpoint a different checksum need not mean a changed file,
/// so this only warns. The pipe still compares the number of samples.
void accept_earlier_tokens(const CheckpointSummary& saved, const Recipe& recipe, Facts& identity) {
  const auto then = saved.identity.find("--data");
  if (!predates_packing(saved) || recipe.data.all.summary.forms.empty() ||
      then == saved.identity.end() || then->second == identity.at("--data")) {
    return;
  }
  say(fmt::format(
      "warning: the run began on {}, and goes on with {}; unless the data has changed, that is "
      "because this version reads some records differently, as CHANGELOG.md lists",
      printable(then->second), identity.at("--data")));
  identity["tokens of --data"] = identity.extract("--data").mapped();
}

int64_t model_bytes(const lm::ModelConfig& config, DType dtype) {
  int64_t bytes = 0;
  for (const auto& [name, shape] : tensor_shapes(lm::make_model(config))) {
    if (config.lora.rank == 0 || config.lora.holds(name)) bytes += shape.product() * size_of(dtype);
  }
  return bytes;
}

/// Calls `visit(name, flag)` for each flag that a resumed run inherits unless it is given again.
void for_each_lasting_flag(auto& flags, const auto& visit) {
  visit("steps", flags.steps);
  visit("epochs", flags.epochs);
  visit("lr", flags.lr);
  visit("min-lr", flags.min_lr);
  visit("warmup", flags.warmup);
  visit("beta1", flags.beta1);
  visit("beta2", flags.beta2);
  visit("momentum", flags.momentum);
  visit("weight-decay", flags.weight_decay);
  visit("clip", flags.clip);
  visit("dpo-beta", flags.dpo_beta);
  visit("checkpoint-every", flags.checkpoint_every);
  visit("eval-every", flags.eval_every);
}

/// The same for the switches that decide what is learned. Once on, they stay on in a resumed run.
void for_each_lasting_switch(auto& flags, const auto& visit) {
  visit("join-text", flags.data.join_text);
  visit("no-detect", flags.data.no_detect);
  visit("byte-tokens", flags.data.byte_tokens);
  visit("frozen-tokens", flags.frozen_tokens);
}

Facts lasting_flags(const TrainFlags& flags) {
  Facts notes{{"defaults", defaults_version}};
  for_each_lasting_flag(flags, [&](const char* name, const auto& flag) {
    if (flag) notes[name] = fmt::to_string(*flag);
  });
  if (flags.optimizer) notes["optimizer"] = *flags.optimizer;
  if (flags.seq) notes["seq"] = fmt::to_string(*flags.seq);
  for_each_lasting_switch(flags, [&](const char* name, bool is_on) {
    if (is_on) notes[name] = "true";
  });
  if (const std::string& columns = flags.data.columns.text(); !columns.empty())
    notes["columns"] = columns;
  notes["chat-date"] = flags.data.chat_date.value();
  if (flags.max_time) notes["max-time"] = fmt::to_string(flags.max_time->count());
  return notes;
}

/// Adds the defaults from when `saved` was written to its notes, as if they had been given as
/// flags.
void note_earlier_defaults(CheckpointSummary& saved) {
  Facts& notes = saved.notes;
  if (!notes.contains("epochs") && !notes.contains("max-time")) notes.emplace("steps", "1000");
  notes.insert({{"seq", saved.identity["--seq"]},
                {"join-text", "true"},
                {"no-detect", "true"},
                {"byte-tokens", "true"},
                {"columns", "ignore=*"},
                {"frozen-tokens", "true"},
                {"chat-date", "none"}});
}

/// Inherits the flags that decide which samples there are, since their defaults depend on the data
/// and on the day.
void inherit_data_flags(TrainFlags& flags, const CheckpointSummary& saved) {
  const auto number = [&](const char* name, std::optional<int64_t>& flag, const Facts& facts,
                          const char* key) {
    if (flag || !facts.contains(key)) return;
    const std::string& text = facts.at(key);
    std::from_chars(text.data(), text.data() + text.size(), flag.emplace());
    flags.settings += fmt::format("{} = {}\n", name, *flag);
  };
  number("seq", flags.seq, saved.notes, "seq");
  number("batch", flags.batch, saved.identity, "--batch");
  for_each_lasting_switch(
      flags, [&](const char* name, bool& is_on) { is_on = is_on || saved.notes.contains(name); });
  if (flags.data.columns.text().empty() && saved.notes.contains("columns")) {
    flags.data.columns.add(saved.notes.at("columns"));
  }
  if (!flags.data.chat_date) flags.data.chat_date = saved.notes.at("chat-date");
}

/// A checkpoint has the state of one optimizer, which another could not go on from.
void inherit_optimizer(TrainFlags& flags, const Facts& notes) {
  const bool is_noted = notes.contains("optimizer");
  const std::string earlier = is_noted ? notes.at("optimizer") : "adamw";
  if (flags.optimizer.value_or(earlier) != earlier) {
    throw InputError(
        "the run in {} has --optimizer {}, so it cannot go on with {}; leave the flag out, or "
        "start a new run from it with --model",
        flags.out.string(), printable(earlier), *flags.optimizer);
  }
  if (flags.optimizer || !is_noted) return;
  flags.optimizer = earlier;
  flags.settings += fmt::format("optimizer = \"{}\"\n", printable(earlier));
}

void inherit(TrainFlags& flags, CheckpointSummary saved) {
  if (predates_packing(saved)) note_earlier_defaults(saved);
  inherit_data_flags(flags, saved);
  inherit_optimizer(flags, saved.notes);
  flags.model = at_first_commit(flags.model, saved.notes["commit"]);
  flags.began_at_random = saved.notes.contains("in place") && saved.identity["--model"] == "random";
  if (flags.steps || flags.epochs) {
    for (const char* end : {"steps", "epochs"}) saved.notes.erase(end);
  }
  for_each_lasting_flag(flags, [&](const char* name, auto& flag) {
    if (flag || !saved.notes.contains(name)) return;
    const std::string& text = saved.notes[name];
    std::from_chars(text.data(), text.data() + text.size(), flag.emplace());
    flags.settings += fmt::format("{} = {}\n", name, *flag);
  });
  // A run that only --max-time was to end must not end at the default number of steps instead.
  if (!flags.steps && !flags.epochs && !flags.max_time && saved.notes.contains("max-time")) {
    flags.max_time = std::chrono::duration<double>(std::stod(saved.notes["max-time"]));
    flags.settings += fmt::format("max-time = \"{}s\"\n", flags.max_time->count());
  }
  const Rounding& rounding = saved.rounding;
  if (flags.cluster.replicas == 0) flags.cluster.replicas = rounding.replicas;
  if (!flags.microbatches) flags.microbatches = rounding.microbatches;
  if (!flags.precision) flags.precision = parse_precision(rounding.precision);
}

}  // namespace

std::optional<CheckpointSummary> resumed_checkpoint(const TrainFlags& flags) {
  return flags.resume ? peek_checkpoint(checkpoint_folder(flags)) : std::nullopt;
}

TrainFlags completed(TrainFlags flags) {
  flags.resume |= !flags.out.empty() && is_requeued_run(checkpoint_folder(flags));
  const auto saved = resumed_checkpoint(flags);
  if (saved) inherit(flags, *saved);
  if (saved && flags.steps.value_or(saved->steps) < saved->steps) {
    throw InputError("the run in {} is at step {} already, which is past --steps {}",
                     flags.out.string(), saved->steps, *flags.steps);
  }
  flags.cluster.replicas = std::max(flags.cluster.replicas, 1);
  if (!flags.data.chat_date) {
    const Facts earlier = flags.resume ? peek_run_notes(checkpoint_folder(flags)) : Facts();
    flags.data.chat_date =
        earlier.contains("chat-date") ? earlier.at("chat-date") : current_chat_date();
  }
  return flags;
}

CheckpointOptions prepare_checkpoints(const TrainFlags& flags, const SaveFlags& saving,
                                      const Recipe& recipe) {
  using enum CheckpointOptions::Earlier;
  const std::string source = frozen_source(recipe.model, flags.out);
  if (flags.out.empty()) {
    require_flag(!flags.resume, "--resume", "--out");
    require_flag(!flags.checkpoint_every, "--checkpoint-every", "--out");
    return {.source = source};
  }
  const std::filesystem::path folder = checkpoint_folder(flags);
  if (has_checkpoints(flags.out) && !flags.resume && !flags.overwrite) {
    throw InputError(
        "{} holds an earlier run; choose another --out, or pass --resume or --overwrite",
        flags.out.string());
  }
  prepare_output(flags.out, flags.overwrite || (flags.resume && has_checkpoints(flags.out)),
                 recipe.model);
  Facts identity = identity_of(flags, recipe);
  Facts notes = lasting_flags(flags);
  if (recipe.model.is_stored_in(flags.out)) notes["in place"] = "true";
  if (const std::string commit = hub_commit(recipe.model); !commit.empty())
    notes["commit"] = commit;
  saving.note_in(notes);
  const auto saved = resumed_checkpoint(flags);
  // The pipe checks each weight that a checkpoint refers to, which saves reading them all here.
  if (saved ? saved->source.empty() : source.empty()) {
    identity["--model"] = describe_weights(recipe.model.weights);
  }
  if (saved) {
    if (flags.epochs && recipe.steps < saved->steps) {
      throw InputError("the run in {} is at step {} already, which is past --epochs {}",
                       flags.out.string(), saved->steps, *flags.epochs);
    }
    accept_earlier_tokens(*saved, recipe, identity);
    // A run that trains in place overwrites its initial weights, and the checkpoint has all that it
    // needs.
    if (notes.contains("in place") && saved->notes.contains("in place")) {
      for (const char* fact : {"--model", first_adapter}) {
        if (saved->identity.contains(fact)) identity[fact] = saved->identity.at(fact);
      }
    }
  }
  return {.folder = folder,
          .every = flags.checkpoint_every.value_or(0),
          .earlier = flags.resume ? resume : overwrite,
          .identity = identity,
          .spare_bytes = model_bytes(recipe.model.config, saving.options().dtype),
          .notes = notes,
          .source = source};
}

}  // namespace troupe::cli
