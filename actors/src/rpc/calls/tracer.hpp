#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "rpc/protocol/mail.hpp"
#include "rpc/state/timers.hpp"
#include "troupe/actors/trace_writer.hpp"

namespace troupe::rpc {

/// Records when calls and actors' handlers run, and sends that to rank 0, which writes one file.
/// Any thread may call it, except where the agent is named.
class Tracer {
 public:
  /// One slice of the trace, on the track of `actor`, or else on the calling thread's.
  class [[nodiscard]] Span {
   public:
    Span(Tracer& tracer, std::string_view name, Id call, std::string_view actor = {});
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    friend class Tracer;

    Tracer* tracer_;
    std::optional<TraceEvent> event_;  // Empty if there is no trace.
    const Span* outer_ = nullptr;
  };

  Tracer(Mail& mail, Timers& timers) : mail_(&mail), timers_(&timers) {}

  /// On rank 0, before the agent starts. Throws an `InputError` if the file cannot be written.
  void write_to(const std::filesystem::path& path, const std::string& own_name);
  void turn_on() { is_on_ = true; }
  bool is_on() const { return is_on_; }

  /// Begins the arrow that ends at the `Span` of the same call.
  void note_send(std::string_view name, Id call);
  void flush();
  /// For the agent of rank 0.
  void write(const TraceBatch& batch);

 private:
  void record(TraceEvent event);

  Mail* mail_;
  Timers* timers_;
  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  std::vector<TraceEvent> events_;

  std::optional<TraceWriter> file_;
  int64_t origin_ = 0;
  std::map<WorkerId, std::map<std::string, int>> tracks_;
};

}  // namespace troupe::rpc
