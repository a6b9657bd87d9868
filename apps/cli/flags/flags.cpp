#include "flags/flags.hpp"

#include <charconv>
#include <map>

#include "troupe/pipeline/schedule.hpp"

namespace troupe::cli {
namespace {

constexpr Range counts{1, 1e9};
constexpr Range fractions{0, 1};
constexpr Range below_one{0, 0.999999};

std::chrono::duration<double> parse_duration(std::string_view text) {
  static const std::map<std::string_view, double> units{
      {"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86400}};
  double amount = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), amount);
  const auto unit = units.find({rest, text.end()});
  if (error != std::errc() || unit == units.end() || !(amount > 0 && amount < 1e9)) {
    throw InputError("'{}' is not a time such as 90s, 30m, 8h or 2d", text);
  }
  return std::chrono::duration<double>(amount * unit->second);
}

std::vector<int> parse_balance(std::string_view text) {
  std::vector<int> sizes;
  if (text == "estimate" || text == "parameters" || text == "time") return sizes;
  for (const char* next = text.begin();; ++next) {
    const auto [rest, error] = std::from_chars(next, text.end(), sizes.emplace_back());
    if (error != std::errc() || (rest != text.end() && *rest != ',')) {
      throw InputError("'{}' is not estimate, parameters, time, or a list such as 6,4", text);
    }
    if (rest == text.end()) return sizes;
    next = rest;
  }
}

lm::Quantization parse_quantization(std::string_view text) {
  using enum lm::Quantization;
  for (const lm::Quantization quantization : {none, int8, int4}) {
    if (text == to_string(quantization)) return quantization;
  }
  throw InputError("'{}' is not int8, int4 or none", text);
}

std::vector<std::string> parse_names(const std::string& text) {
  std::vector<std::string> names(1);
  for (const char c : text) {
    if (c == ',') names.emplace_back();
    if (c != ',' && c != ' ') names.back() += c;
  }
  return names;
}

std::string parse_optimizer(const std::string& text) {
  if (text != "adamw" && text != "muon") throw InputError("'{}' is not one of: adamw, muon", text);
  return text;
}

}  // namespace

void add_model_option(Command& command, std::string& model) {
  command.option("--model", "MODEL", "A Hugging Face folder or adapter, or ORG/NAME on the Hub",
                 [&model](const std::string& text) {
                   if (text.empty()) throw InputError("the name is empty");
                   model = text;
                 });
}

void StageFlags::add_to(Command& command) {
  command.cluster_options(cluster);
  command.option("--device", "DEVICES",
                 "cpu (the default), cuda for a stage per GPU, auto, or a list such as cuda:0,cpu",
                 [this](const std::string& text) { devices = Devices::parse(text); });
  command.option("--precision", "TYPE", "fp32 (the default), or bf16 with fp32 weights",
                 [this](const std::string& text) { precision = parse_precision(text); });
  command.option("--quantize", "TYPE", "Hold frozen weights in blocks of int8 or int4",
                 [this](const std::string& text) { quantization = parse_quantization(text); });
}

void StageFlags::check_devices() const {
  if (cluster.nodes.empty()) devices.local_stages();
}

int StageFlags::stages(int on_cpu) const {
  if (cluster.stages > 0) return cluster.stages;
  auto workers = static_cast<int>(cluster.nodes.size());
  if (workers == 0) workers = devices.local_stages();
  if (workers == 0) workers = on_cpu;
  return std::max(workers / cluster.replicas, 1);
}

PipeOptions StageFlags::pipe_options(const Weights& weights) const {
  return {.weights = weights, .devices = devices, .precision = precision.value_or(Precision::fp32)};
}

void TrainFlags::add_to(Command& command) {
  add_model_option(command, model);
  data.add_to(command);
  command.option("--out", out, "The folder for the trained model; without it, nothing is saved");
  command.flag("--overwrite", overwrite, "Replace an earlier run in --out");
  command.flag("--resume", resume, "Go on from the newest whole checkpoint in --out");
  command.option("--checkpoint-every", checkpoint_every, counts,
                 "Steps between checkpoints (default: by the clock, at most 10 minutes)");
  command.seconds("--wait-for-nodes", {0, 1e7},
                  "How long to wait when too few nodes are left (default: 1800)",
                  [this](std::chrono::milliseconds time) { recovery.wait_for_nodes = time; });
  command.option("--backup-memory", "SIZE",
                 "What a process may spend on copies of the state (default: what it can spare)",
                 [this](const std::string& text) { recovery.backup_bytes = parse_size(text); });
  command.option("--metrics", metrics, "Append a JSON line per step and per evaluation");
  command.option("--trace", trace, "Write a trace of all the stages, for Perfetto");

  command.option("--batch", batch, counts,
                 "Records or samples per step (default: 12, or fewer for little data)");
  command.option(
      "--seq", seq, counts,
      "Tokens per sample (default: whole records; for text 512, or 64 from random weights)");
  command.option("--steps", steps, {1, 1e15},
                 "Steps to take (default: 3 epochs; 1000 from random weights)");
  command.option("--epochs", epochs, counts, "End after this many passes over the data");
  command.alternatives("--steps", "--epochs");
  command.option("--max-time", "TIME", "End after this long, such as 90s or 8h",
                 [this](const std::string& text) { max_time = parse_duration(text); });
  command.option("--seed", seed, {}, "For the first weights, the shuffle and dropout");
  command.flag("--no-shuffle", no_shuffle, "Take the samples in order");

  command.option("--optimizer", "adamw|muon",
                 "muon leaves embeddings, the head, norms and biases to AdamW (default: adamw)",
                 [this](const std::string& text) { optimizer = parse_optimizer(text); });
  command.option("--lr", lr, {},
                 "The peak learning rate (default: 1e-3; 5e-5 from trained weights; 2e-4 for LoRA; "
                 "less for DPO)");
  command.option("--warmup", warmup, {}, "Steps up to the peak (default: a tenth, at most 100)");
  command.option("--min-lr", min_lr, {}, "Where the cosine ends (default: a tenth of the peak)");
  command.option("--beta1", beta1, below_one, "AdamW's decay of the mean gradient (default: 0.9)");
  command.option("--beta2", beta2, below_one, "AdamW's decay of the mean square (default: 0.95)");
  command.option("--momentum", momentum, below_one,
                 "Muon's decay of the mean gradient (default: 0.95)");
  command.option("--weight-decay", weight_decay, {},
                 "For parameters of two or more dimensions (default: 0.1)");
  command.option("--clip", clip, {}, "The largest gradient norm; 0 for no limit (default: 1)");
  command.option("--dropout", dropout, fractions, "In place of the model's own rates");

  command.option("--router-loss", router_loss, {0, 1e6},
                 "The weight of the experts' load-balancing loss (default: the model's own)");
  command.option("--dpo-beta", dpo_beta, {1e-6, 1e3},
                 "For chosen and rejected answers: how close to stay to --model (default: 0.1)");
  command.option("--lora-rank", lora_rank, {1, 4096}, "Train only a LoRA adapter of this rank");
  command.option("--lora-alpha", lora_alpha, {1e-6, 1e6},
                 "Its scale times its rank (default: twice the rank)");
  command.list_option("--lora-targets", "NAMES", "What it adapts, as q_proj,v_proj (default: all)",
                      [this](const std::string& text) { lora_targets = parse_names(text); });
  command.list_option("--lora-modules-to-save", "NAMES",
                      "Modules to train in full beside it, as norm,lm_head",
                      [this](const std::string& text) { lora_saved = parse_names(text); });
  command.flag("--frozen-tokens", frozen_tokens,
               "Under LoRA, do not teach a base model the chat's tokens");

  command.option("--val-data", val_data,
                 "Held-out data, in place of --val-fraction; may be repeated");
  command.option("--val-fraction", val_fraction, below_one, "Hold out this much of the data's end");
  command.alternatives("--val-data", "--val-fraction");
  command.option("--eval-every", eval_every, counts, "Evaluate on some of that every N steps");
  command.option("--sample", sample, {0, 1e6}, "Print N tokens that the trained model writes");

  StageFlags::add_to(command);
  command.option("--microbatches", microbatches, {1, 4096},
                 "Parts of a batch, over all replicas (default: up to 8, of at least 128 tokens)");
  std::vector<std::string> schedule_names{"auto"};
  for (const schedules::Named& named : schedules::all()) schedule_names.push_back(named.name);
  command.option("--schedule", schedule, schedule_names, "The order of a step's work");
  command.option("--recompute", recompute, {"auto", "never", "except-last", "always"},
                 "Run forward passes again, to keep less");
  command.flag("--graphs", graphs, "Replay the training passes from captured graphs");
  command.option(
      "--balance", "HOW",
      "Cut by estimate, parameters or time, or give the layers per partition, as 6,4",
      [this](const std::string& text) { layers_per_partition = parse_balance(balance = text); });
}

}  // namespace troupe::cli
