// The format is Chrome's "Trace Event Format", in which times are microseconds.

#include "troupe/pipeline/trace.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

namespace troupe {
namespace {

/// A job by its stage, pass, partition, microbatch, and whether it is a forward pass.
using JobKey = std::tuple<size_t, uint64_t, int, int, bool>;

/// The events of one step, each with a comma in front.
class StepEvents {
 public:
  StepEvents(const StepResult& step, std::vector<int> tracks, double origin)
      : step_(step.step), tracks_(std::move(tracks)), origin_(origin) {}

  void add_work(size_t stage, const StageProfile& profile) {
    double free_since = profile.begin;
    for (const Activity& job : profile.activities) {
      if (job.is_transfer()) continue;
      if (job.begin > free_since) slice(stage, "idle", free_since, job.begin, "");
      free_since = job.end;
      if (job.kind == Activity::Kind::optimizer) {
        slice(stage, to_string(job.kind), job.begin, job.end, "");
        continue;
      }
      slice(stage, to_string(job.kind), job.begin, job.end, details(job));
      if (job.kind == Activity::Kind::weight_gradient) continue;
      jobs_[{stage, job.pass, job.partition, job.microbatch, job.kind == Activity::Kind::forward}] =
          job;
    }
  }

  /// After all the work. Transfers overlap, so they are asynchronous slices.
  void add_transfer(size_t stage, const Activity& transfer, uint64_t id) {
    const bool is_message = transfer.kind != Activity::Kind::replica_sum;
    const std::string common = fmt::format(R"("name":"{}","id":{})", to_string(transfer.kind), id);
    event(stage, transfer.begin,
          fmt::format(R"("ph":"b","cat":"transfer",{},"args":{{"step":{}{}}})", common, step_,
                      is_message ? details(transfer) : ""));
    event(stage, std::max(transfer.begin, transfer.end), R"("ph":"e","cat":"transfer",)" + common);

    const bool forward = transfer.kind == Activity::Kind::activations;
    const auto from = jobs_.find({transfer.from_stage, transfer.pass, transfer.from_partition,
                                  transfer.microbatch, forward});
    const auto to =
        jobs_.find({stage, transfer.pass, transfer.partition, transfer.microbatch, forward});
    if (!is_message || from == jobs_.end() || to == jobs_.end()) return;
    // An arrow's ends belong to the slices that enclose them.
    event(transfer.from_stage, std::midpoint(from->second.begin, from->second.end),
          R"("ph":"s","cat":"message",)" + common);
    event(stage, std::midpoint(to->second.begin, to->second.end),
          R"("ph":"f","bp":"e","cat":"message",)" + common);
  }

  std::string text;

 private:
  static std::string details(const Activity& job) {
    return fmt::format(R"(,"partition":{},"microbatch":{})", job.partition, job.microbatch);
  }

  /// Whole nanoseconds, so that a slice ends exactly where the next begins.
  double microseconds(double time) const { return std::round((time - origin_) * 1e9) / 1e3; }

  void event(size_t stage, double time, const std::string& fields) {
    text += fmt::format(",\n{{\"pid\":{0},\"tid\":{0},\"ts\":{1:.3f},{2}}}", tracks_.at(stage),
                        microseconds(time), fields);
  }

  void slice(size_t stage, std::string_view name, double begin, double end,
             const std::string& more) {
    event(stage, begin,
          fmt::format(R"("ph":"X","name":"{}","dur":{:.3f},"args":{{"step":{}{}}})", name,
                      microseconds(end) - microseconds(begin), step_, more));
  }

  int64_t step_;
  std::vector<int> tracks_;
  double origin_;
  std::map<JobKey, Activity> jobs_;
};

}  // namespace

TraceFile::TraceFile(std::filesystem::path path) : file_(std::move(path), "driver") {}

void TraceFile::add(const StepResult& step) {
  if (is_full() || step.stages.empty()) return;
  if (tracks_.empty()) origin_ = std::ranges::min(step.stages, {}, &StageProfile::begin).begin;
  // A stage that has moved to another node gets a track of its own.
  std::string names;
  std::vector<int> tracks;
  tracks.reserve(step.stages.size());
  for (const StageProfile& stage : step.stages) {
    const auto [track, is_new] = tracks_.try_emplace(
        fmt::format("stage {}, on {}", tracks.size(), stage.node), tracks_.size() + 1);
    if (is_new) {
      names += TraceWriter::process_name(track->second, track->first) +
               TraceWriter::thread_name(track->second, track->second, "work");
    }
    tracks.push_back(track->second);
  }

  StepEvents events(step, tracks, origin_);
  for (size_t stage = 0; stage < tracks.size(); ++stage) events.add_work(stage, step.stages[stage]);
  for (size_t stage = 0; stage < tracks.size(); ++stage) {
    for (const Activity& activity : step.stages[stage].activities) {
      if (activity.is_transfer()) events.add_transfer(stage, activity, ++arrows_);
    }
  }
  file_.add(names + events.text);
}

}  // namespace troupe
