#include "rpc/calls/tracer.hpp"

#include <unistd.h>

namespace troupe::rpc {
namespace {

thread_local const Tracer::Span* open_span = nullptr;

int64_t trace_time() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string thread_track() { return fmt::format("thread {}", ::gettid()); }

/// A slice, and the end of an arrow that belongs to it. Times are in microseconds.
std::string trace_json(const TraceEvent& event, int process, int thread, int64_t origin) {
  const std::string common =
      fmt::format(R"("pid":{},"tid":{},"ts":{:.3f},"name":{})", process, thread,
                  static_cast<double>(event.begin - origin) / 1e3, TraceWriter::quoted(event.name));
  std::string text = ",\n" + fmt::format(R"({{{},"ph":"X","cat":"{}","dur":{:.3f}}})", common,
                                         event.is_send ? "send" : "work",
                                         static_cast<double>(event.end - event.begin) / 1e3);
  if (event.call == 0) return text;
  return text + ",\n" +
         fmt::format(R"({{{},{},"cat":"message","id":"{:#x}"}})", common,
                     event.is_send ? R"("ph":"s")" : R"("ph":"f","bp":"e")", event.call);
}

}  // namespace

Tracer::Span::Span(Tracer& tracer, std::string_view name, Id call, std::string_view actor)
    : tracer_(&tracer) {
  if (!tracer.is_on()) return;
  event_ = {actor.empty() ? thread_track() : std::string(actor), std::string(name), trace_time(), 0,
            call};
  outer_ = std::exchange(open_span, this);
}

Tracer::Span::~Span() {
  if (!event_) return;
  open_span = outer_;
  event_->end = trace_time();
  tracer_->record(*std::move(event_));
}

void Tracer::write_to(const std::filesystem::path& path, const std::string& own_name) {
  file_.emplace(path, own_name);
  tracks_.try_emplace(0);
  origin_ = trace_time();
  turn_on();
}

void Tracer::note_send(std::string_view name, Id call) {
  if (!is_on()) return;
  const int64_t time = trace_time();
  record({open_span != nullptr ? open_span->event_->track : thread_track(), std::string(name), time,
          time + 1, call, true});
}

void Tracer::record(TraceEvent event) {
  constexpr size_t largest_batch = 4096;
  std::unique_lock lock(mutex_);
  events_.push_back(std::move(event));
  const size_t count = events_.size();
  lock.unlock();
  if (count == 1) timers_->add(Duration(500), [this] { flush(); });
  if (count == largest_batch) flush();
}

void Tracer::flush() {
  const std::scoped_lock lock(mutex_);
  if (!events_.empty()) mail_->send(0, TraceBatch{mail_->self(), std::exchange(events_, {})});
}

void Tracer::write(const TraceBatch& batch) try {
  if (!file_ || file_->is_full()) return;
  std::string text;
  const auto [tracks, is_new_worker] = tracks_.try_emplace(batch.worker);
  if (is_new_worker)
    text += TraceWriter::process_name(batch.worker, mail_->worker(batch.worker).name);
  for (const TraceEvent& event : batch.events) {
    const auto [track, is_new] = tracks->second.try_emplace(event.track, tracks->second.size() + 1);
    if (is_new) text += TraceWriter::thread_name(batch.worker, track->second, event.track);
    text += trace_json(event, batch.worker, track->second, origin_);
  }
  file_->add(text);
} catch (const Error&) {
  file_.reset();  // So a full disk is reported once.
  throw;
}

}  // namespace troupe::rpc
