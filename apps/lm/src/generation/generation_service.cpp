#include "troupe/lm/generation_service.hpp"

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>

namespace troupe::lm {

struct GenerationService::Inbox {
  std::mutex mutex;
  std::condition_variable has_news;
  std::vector<Update> updates;
  std::exception_ptr error;

  void change(const auto& how) {
    {
      const std::scoped_lock lock(mutex);
      how(*this);
    }
    has_news.notify_one();
  }
};

/// Only tasks on `stream` call its methods.
struct GenerationService::Engine {
  struct Owner {
    std::shared_ptr<Inbox> inbox;
    size_t request = 0;
  };

  StreamPtr stream;
  Generator* generator;
  int64_t places;
  std::atomic<int64_t> unfinished = 0;
  Event failure;
  std::map<uint64_t, Owner> owners;  // By sequence.
  bool is_stepping = false;

  void add(const std::shared_ptr<Inbox>& inbox, const std::vector<Request>& requests) {
    for (size_t i = 0; i < requests.size(); ++i) owners[generator->add(requests[i])] = {inbox, i};
    step_soon();
  }

  void cancel_if(const auto& is_meant) {
    std::erase_if(owners, [&](const auto& entry) {
      if (!is_meant(entry.second)) return false;
      generator->cancel(entry.first);
      --unfinished;
      return true;
    });
  }

  // Each step is a task of its own, so whatever has come meanwhile goes before the next one.
  void step_soon() {
    if (owners.empty() || std::exchange(is_stepping, true)) return;
    stream->enqueue([this] {
      is_stepping = false;
      step();
      step_soon();
    });
  }

  void step() try {
    for (const Update& update : generator->step()) deliver(update);
  } catch (const StageError&) {
    fail_all();
  } catch (...) {
    fail_all();
    failure.complete(std::current_exception());
  }

  void deliver(Update update) {
    const Owner owner = owners.at(update.sequence);
    if (update.finish != Finish::not_yet) {
      owners.erase(update.sequence);
      --unfinished;
    }
    update.sequence = owner.request;
    owner.inbox->change([&](Inbox& inbox) { inbox.updates.push_back(update); });
  }

  void fail_all() {
    cancel_if([](const Owner& owner) {
      owner.inbox->change([](Inbox& inbox) { inbox.error = std::current_exception(); });
      return true;
    });
  }
};

GenerationService::GenerationService(Node& node, Generator& generator, int64_t places)
    : engine_(new Engine{node.new_stream(1), &generator, places}) {}

// The second wait is for a step that the first left in the queue.
GenerationService::~GenerationService() {
  engine_->stream->enqueue(
      [engine = engine_.get()] { engine->cancel_if([](const Engine::Owner&) { return true; }); });
  engine_->stream->synchronize();
  engine_->stream->synchronize();
}

std::unique_ptr<GenerationService::Ticket> GenerationService::submit(
    std::vector<Request> requests) {
  for (const Request& request : requests) engine_->generator->check(request);
  const int64_t count = std::ssize(requests);
  if (count > engine_->places) {
    throw InputError("the request has {} sequences, and there are places for {}", count,
                     engine_->places);
  }
  for (int64_t taken = engine_->unfinished;;) {
    if (taken + count > engine_->places) {
      throw QueueFull("{} of {} places are taken; try again later", taken, engine_->places);
    }
    if (engine_->unfinished.compare_exchange_weak(taken, taken + count)) break;
  }
  const auto inbox = std::make_shared<Inbox>();
  engine_->stream->enqueue([engine = engine_.get(), inbox, requests = std::move(requests)] {
    engine->add(inbox, requests);
  });
  return std::make_unique<Ticket>(engine_, inbox);
}

int64_t GenerationService::unfinished() const { return engine_->unfinished; }
Event GenerationService::failure() const { return engine_->failure; }

GenerationService::Ticket::Ticket(std::shared_ptr<Engine> engine, std::shared_ptr<Inbox> inbox)
    : engine_(std::move(engine)), inbox_(std::move(inbox)) {}

GenerationService::Ticket::~Ticket() {
  engine_->stream->enqueue([engine = engine_.get(), inbox = inbox_] {
    engine->cancel_if([&](const Engine::Owner& owner) { return owner.inbox == inbox; });
  });
}

void GenerationService::Ticket::cancel(size_t request) {
  engine_->stream->enqueue([engine = engine_.get(), inbox = inbox_, request] {
    engine->cancel_if([&](const Engine::Owner& owner) {
      return owner.inbox == inbox && owner.request == request;
    });
  });
}

std::vector<Update> GenerationService::Ticket::wait(std::chrono::milliseconds longest) {
  std::unique_lock lock(inbox_->mutex);
  inbox_->has_news.wait_for(lock, longest,
                            [this] { return !inbox_->updates.empty() || inbox_->error; });
  if (inbox_->updates.empty() && inbox_->error) std::rethrow_exception(inbox_->error);
  return std::exchange(inbox_->updates, {});
}

}  // namespace troupe::lm
