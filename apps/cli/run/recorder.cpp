#include "run/recorder.hpp"

#include <nlohmann/json.hpp>

#include "report/report.hpp"
#include "run/run_folder.hpp"

namespace troupe::cli {
namespace {

void replace_file(const std::filesystem::path& path, const std::string& text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

/// Empty if the file is absent, cannot be read, or is larger than any that a run writes.
std::string earlier_text(const std::filesystem::path& path) try {
  constexpr int64_t most_bytes = 64 << 20;
  const InputFile file(path);
  return file.size() > most_bytes ? "" : file.read(0, file.size());
} catch (const InputError&) {
  return "";
}

}  // namespace

Recorder::Recorder(const TrainFlags& flags, const Recipe& recipe)
    : flags_(&flags),
      recipe_(&recipe),
      metrics_(flags.metrics),
      progress_(recipe.steps, flags.max_time) {}

void Recorder::begin(const std::string& subject, bool is_finished) {
  subject_ = subject;
  if (!flags_->trace.empty()) trace_.emplace(flags_->trace);
  if (!flags_->out.empty()) {
    const std::filesystem::path settings = flags_->out / settings_file;
    if (is_finished) settings_ = earlier_text(settings);
    if (settings_.empty()) replace_file(settings, settings_ = flags_->settings);
    history_.attach(flags_->out / history_file, flags_->resume, [this](const Error& error) {
      note(fmt::format("{}; the run goes on without saving its history", error.what()));
    });
  }
  start_ = last_step_ = Clock::now();
}

void Recorder::step(const StepResult& result) {
  const Clock::time_point now = Clock::now();
  const Seconds took = now - std::exchange(last_step_, now);
  const int64_t tokens = recipe_->tokens_in(result.step);
  const double rate = static_cast<double>(tokens) / took.count();
  std::vector<double> idle(result.stages.size());
  std::ranges::transform(result.stages, idle.begin(), &StageProfile::idle_share);
  nlohmann::ordered_json record{{"step", result.step},           {"loss", result.loss},
                                {"grad_norm", result.grad_norm}, {"lr", result.lr},
                                {"step_s", took.count()},        {"tokens", tokens},
                                {"tokens_per_s", rate},          {"idle", idle}};
  for (const auto& [name, value] : result.metrics) record[name] = value;
  add_metrics(record);
  history_.add_step(result.step, result.loss, rate);
  usage_.add(result, tokens, took);
  progress_.step(result.step, result.loss, tokens, took, now - start_);
  add_to_trace(result);
}

// A failure to write the metrics or the trace is only noted, since it is not worth losing the steps
// since the last checkpoint.
void Recorder::add_metrics(const nlohmann::ordered_json& record) try {
  metrics_.add(record);
} catch (const Error& error) {
  note(fmt::format("{}; the run goes on without its metrics", error.what()));
  metrics_ = MetricsLog(std::filesystem::path());
}

void Recorder::add_to_trace(const StepResult& result) try {
  if (!trace_) return;
  trace_->add(result);
  if (trace_->is_full()) throw Error("the trace has reached {} MiB", TraceFile::max_bytes >> 20);
} catch (const Error& error) {
  note(fmt::format("{}; the run goes on without its trace", error.what()));
  trace_.reset();
}

void Recorder::validation(int64_t step, double loss) {
  add_metrics({{"step", step}, {"val_loss", loss}});
  history_.add_validation(step, loss);
  note(fmt::format("step {}  validation loss {:.4f}", step, loss));
}

void Recorder::event(const PipeEvent& event) {
  if (event.kind == PipeEvent::Kind::checkpoint) return;
  if (event.kind == PipeEvent::Kind::rollback) usage_.start_over();
  note(event.text);
  if (event.kind != PipeEvent::Kind::weights) history_.add_incident(event);
}

void Recorder::summarize() {
  for (const std::string& line : usage_.summary()) note(line);
}

void Recorder::write_report(const std::string& outcome) try {
  if (flags_->out.empty()) return;
  const std::filesystem::path page = flags_->out / report_file;
  const ReportText text{flags_->out.string(), subject_, outcome, settings_,
                        flags_->resume ? earlier_text(page) : ""};
  replace_file(page, report_page(text, history_, usage_));
} catch (const Error& error) {
  note(error.what());
}

}  // namespace troupe::cli
