#include "store/keeper.hpp"

#include "store/state_store.hpp"
#include "troupe/actors/active_jobs.hpp"
#include "troupe/tensor/storage.hpp"

namespace troupe::pipeline {
namespace {

/// How long a store without a driver waits for its run to be resumed.
constexpr std::chrono::minutes orphan_lifetime(15);

struct ExpireStore : LocalMessage {
  uint64_t run = 0;
  uint64_t orphaning = 0;
};

/// Transfers and the cache's writes have streams of their own, so they never hold it up.
class Keeper final : public caf::event_based_actor {
 public:
  Keeper(caf::actor_config& config, Exchange* exchange)
      : event_based_actor(config),
        exchange_(exchange),
        cache_(std::make_shared<WeightCache>(exchange->node().options().cache_folder,
                                             exchange->node().options().cache_bytes)) {}

  const char* name() const override { return "troupe.keeper"; }

  void on_exit() override {
    runs_.clear();
    cache_writer_.reset();
  }

  caf::behavior make_behavior() override {
    return {
        [this](const ListState& request) { list(request); },
        [this](const ReleaseState& request) { release(request); },
        [this](const RetainState& request) {
          if (Run* run = find(request.run)) run->store.retain(request);
          publish();
        },
        [this](const SendState& request) { start_transfer(request); },
        [this](const StatePiece& piece) { exchange_->send(piece.sender, PieceTaken{take(piece)}); },
        [this](const AdoptState& request) {
          caf::anon_send(exchange_->find(request.stage),
                         Withdrawal{{}, tensors_of(request.run, request.keys), cache_});
        },
        [this](const Deposit& deposit) { take(deposit); },
        [this](const NodeLost& lost) {
          for (auto& [id, run] : runs_) {
            if (run.orphaning == 0 && run.store.driver().node == lost.node) orphan(id, run);
          }
        },
        [this](const ExpireStore& due) {
          const Run* run = find(due.run);
          if (run != nullptr && run->orphaning == due.orphaning) free(due.run);
        },
        [this](const NodeLeaving& leaving) {
          for (const auto& [id, run] : runs_) exchange_->send(run.store.driver(), leaving);
        },
    };
  }

 private:
  struct Run {
    StateStore store;
    uint64_t orphaning = 0;               // 0 while the store has a driver.
    std::map<NodeId, StreamPtr> senders;  // By receiver.
  };

  Run* find(uint64_t run) {
    const auto found = runs_.find(run);
    return found == runs_.end() ? nullptr : &found->second;
  }

  KeptTensors tensors_of(uint64_t id, const std::vector<StateKey>& keys) {
    const Run* run = find(id);
    return run != nullptr ? run->store.find(keys) : StateStore().find(keys);
  }

  void list(const ListState& request) {
    Run& run = runs_[request.run];
    run.orphaning = 0;
    run.senders.clear();
    if (std::erase_if(runs_, [](const auto& other) { return other.second.orphaning != 0; }) > 0) {
      release_cached_memory();
    }
    StateListed listing = run.store.claim(request);
    listing.node = exchange_->id();
    std::ranges::copy_if(request.cacheable, std::back_inserter(listing.cached),
                         [this](const StateKey& key) { return cache_->contains(key.origin); });
    exchange_->watch(request.driver.node, caf::actor_cast<caf::actor>(this));
    publish();
    exchange_->send(request.driver, std::move(listing));
  }

  void release(const ReleaseState& request) {
    Run* run = find(request.run);
    if (run == nullptr || run->store.driver().name != request.driver.name) return;
    request.keeps_state ? orphan(request.run, *run) : free(request.run);
  }

  void orphan(uint64_t id, Run& run) {
    run.senders.clear();
    delayed_send(this, orphan_lifetime, ExpireStore{{}, id, run.orphaning = ++orphanings_});
    publish();
  }

  void free(uint64_t id) {
    runs_.erase(id);
    release_cached_memory();
    publish();
  }

  void start_transfer(const SendState& request) try {
    Run* run = find(request.run);
    if (run == nullptr) throw Error("the node has given up the run's state");
    StreamPtr& stream = run->senders[request.to.node];
    if (!stream) stream = exchange_->node().new_stream(1);
    // Shared and then moved from, so that no copy of the task keeps a tensor that has been sent.
    const auto tensors = std::make_shared<KeptTensors>(run->store.find(request.keys));
    stream->enqueue([exchange = exchange_, request, tensors, cache = cache_] {
      exchange->send(request.driver, send_state(*exchange, request, std::move(*tensors), *cache));
    });
  } catch (...) {
    exchange_->send(request.driver, StateSent{.id = request.id, .failure = current_error()});
  }

  /// Returns why it cannot, if so.
  std::string take(const StatePiece& piece) try {
    Run* run = find(piece.run);
    if (run == nullptr) throw Error("the transfer was called off");
    add_to_cache(run->store, run->store.receive(piece));
    return "";
  } catch (...) {
    return current_error();
  }

  void take(const Deposit& deposit) {
    Run* run = find(deposit.run);
    if (run == nullptr) return;
    run->store.add(deposit.tensors, deposit.version);
    add_to_cache(run->store, deposit.tensors);
    publish();
  }

  void add_to_cache(const StateStore& store, const KeptTensors& tensors) try {
    for (const auto& [key, tensor] : tensors) {
      if (!store.is_cacheable(key)) continue;
      if (!cache_writer_) cache_writer_ = exchange_->node().new_stream(1);
      if (!cache_->add(key.origin, tensor)) continue;
      cache_writer_->enqueue([cache = cache_, origin = key.origin] { cache->write(origin); });
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // A node that has no thread to spare does without the cache.
  }

  void publish() {
    std::vector<KeptState> kept;
    for (const auto& [id, run] : runs_) {
      kept.emplace_back(run.store.summary()).driver =
          run.orphaning == 0 ? run.store.driver().node : 0;
    }
    exchange_->node().active_jobs().keep(keeper_name, std::move(kept));
  }

  Exchange* exchange_;
  std::shared_ptr<WeightCache> cache_;
  StreamPtr cache_writer_;
  std::map<uint64_t, Run> runs_;
  uint64_t orphanings_ = 0;
};

}  // namespace

void register_keeper() {
  register_messages<ListState, ReleaseState, RetainState, SendState, AdoptState, LendState,
                    ReadFiles, StateListed, StateSent, Filled, StatePiece, PieceTaken>();
  register_service(keeper_name, [](Exchange& exchange) -> caf::actor {
    return exchange.system().spawn<Keeper>(&exchange);
  });
}

}  // namespace troupe::pipeline
