#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "troupe/lm/generator.hpp"

namespace troupe::lm {

/// Too many sequences are running or waiting. The same request may succeed later.
class QueueFull : public Error {
 public:
  using Error::Error;
};

/// Shares a generator among threads. A stream actor owns it, and takes their requests and
/// cancellations between its steps.
class GenerationService {
  struct Engine;
  struct Inbox;

 public:
  /// One caller's sequences. Destroying it cancels those that have not finished. The service must
  /// outlive it.
  class Ticket {
   public:
    Ticket(std::shared_ptr<Engine> engine, std::shared_ptr<Inbox> inbox);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    /// The news since the last call, which is empty if none came in time. An update's `sequence` is
    /// the position of its request. Throws what has made the generator fail.
    std::vector<Update> wait(std::chrono::milliseconds longest);
    void cancel(size_t request);

   private:
    std::shared_ptr<Engine> engine_;
    std::shared_ptr<Inbox> inbox_;
  };

  /// `places` is the most sequences that may be unfinished. Nothing else may use the generator or
  /// its pipe while the service lives.
  GenerationService(Node& node, Generator& generator, int64_t places);
  GenerationService(const GenerationService&) = delete;
  GenerationService& operator=(const GenerationService&) = delete;
  ~GenerationService();

  /// Takes all of the requests, or throws: `QueueFull`, or what `Generator::check` does.
  std::unique_ptr<Ticket> submit(std::vector<Request> requests);
  /// How many sequences are running or waiting.
  int64_t unfinished() const;
  /// Completes, with the error, when the pipe is of no more use. A `StageError` fails only the
  /// sequences that are unfinished at that time.
  Event failure() const;

 private:
  std::shared_ptr<Engine> engine_;
};

}  // namespace troupe::lm
