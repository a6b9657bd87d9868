#pragma once

// The workers: processes that run the same program, and can each call any other.
//
// Any thread may call these functions. `join`, `leave` and `barrier` throw an `Error` within a
// remote call, a continuation or an actor, where they would wait for themselves. `barrier`, `self`,
// `workers` and `census` throw an `Error` before `init` and after `join`.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/program.hpp"
#include "troupe/actors/rpc/future.hpp"

namespace troupe::rpc {

inline constexpr int max_workers = 1024;

struct Worker {
  enum class State : uint8_t {
    up,
    leaving,  ///< It finishes its work, after `remove_worker`.
    left,
    lost,
  };

  std::string name;
  int rank = 0;
  HostPort address;  ///< The worker's node, which a `Cluster` can use as well.
  State state = State::up;
  int restarts = 0;   ///< How many processes have had this rank before the present one.
  std::string cause;  ///< Why it is lost.

  bool is_live() const { return state == State::up || state == State::leaving; }

  TROUPE_FIELDS(name, rank, address, state, restarts, cause)
};

struct Options {
  // A worker's place comes from these three, or else from the environment that torchrun, Open MPI
  // or Slurm has set. With no rank from either, this process is rank 0 and starts the others
  // itself.

  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<HostPort> rendezvous;  ///< Where rank 0 listens.

  /// The world size if nothing else gives one.
  int workers = 2;
  /// The command-line arguments for the workers that this process starts; by default its own.
  std::optional<std::vector<std::string>> arguments;

  /// This worker's name; by default `names[rank]`, or else "worker" and its rank.
  std::string name;
  std::vector<std::string> names;
  /// The address to listen on; by default the local address from which the rendezvous is reached.
  std::string host;

  /// How long `init` waits for all the workers.
  Duration startup = std::chrono::seconds(60);
  /// For calls that give no time-out of their own. By default a call waits for as long as its
  /// callee lives.
  std::optional<Duration> timeout;
  /// How many incoming calls run on this worker at once. The limit holds per level of nesting, so
  /// it never holds up the calls that those calls make.
  int concurrency = 16;
  /// Each rank, and each call that runs here, derives its own random numbers from this seed. A
  /// thread that has called `manual_seed` keeps its seed.
  uint64_t seed = 0;
  /// By callee's name: a map from each of our GPUs to the callee's GPU on which its tensors arrive.
  /// Results come back by the inverse map. A GPU that is not listed keeps its number.
  std::map<std::string, std::map<int, int>> device_maps;
  NodeOptions node;

  /// Joins the running group at `rendezvous` as a further worker, with the next free rank.
  bool is_extra = false;
  /// How often this process starts each of its own workers again, after that worker is lost.
  int restarts = 0;
  /// How many bytes of this worker's messages may wait in one actor's mailbox.
  int64_t mailbox_bytes = 32 << 20;
  /// Where messages wait that one handler has sent beyond that.
  std::filesystem::path spill_folder = "/var/tmp";
  /// On rank 0: where to write a trace of all the workers' calls and actors.
  std::filesystem::path trace;
};

/// Makes this process a worker, and returns once all workers are linked. In a group that is running
/// already, it takes the place of the lost worker that had its rank. Throws an `InputError` for
/// settings that are wrong or disagree with another worker's, a `NodeError` if a worker does not
/// arrive, and an `Error` if this process is a worker already.
void init(const Options& options = {});

/// Serves calls until every worker has called `join` and nothing is in flight, and then ends RPC.
/// Returns a description of each failure that the job has not recovered from: a lost worker, or a
/// supervision tree that gave up. If it takes long, rank 0 says on standard error what it waits
/// for. A second call does nothing.
std::vector<std::string> join();

/// Ends RPC without waiting for the others, to whom this worker is then lost.
void leave();

/// Waits until every worker has called `barrier`. Throws a `NodeError` if a worker is lost, or has
/// called `join` instead.
void barrier();

Worker self();
/// All workers by rank, including those that are lost or have left.
std::vector<Worker> workers();
/// Those whose state is `up`.
std::vector<Worker> live_workers();

/// Has rank 0 start a further worker on its own machine, with the next free rank.
Future<Worker> add_worker();
/// Has a worker other than rank 0 finish its calls and messages, within its patience, and leave.
/// Its supervised actors go on elsewhere, and its `join` returns. The future is ready once the
/// worker is gone.
Future<void> remove_worker(int rank);

/// The changes of the group from now on, in order. Each event is a worker in its new state. Copies
/// share one queue of events, and any thread may use them.
class WorkerEvents {
 public:
  WorkerEvents();
  /// It fails once RPC has ended. `join` does not wait for it.
  Future<Worker> next() const;

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

/// What this worker keeps at present.
struct Census {
  int64_t calls = 0;  ///< Calls from this worker that are unanswered.
  int64_t contexts = 0;
  int64_t objects = 0;  ///< Objects that it owns, and that references keep alive.

  TROUPE_FIELDS(calls, contexts, objects)
};

Census census();

/// Adds the flags --rank, --world-size, --rendezvous, --name, --host, --startup, --timeout, --join,
/// --restarts and --trace, and a node's flags. `options` must outlive `Program::run`.
void add_options(Command command, Options& options);

/// The whole of `main` for most programs: reads those flags, and calls `init`, `work` and `join`.
/// Every worker runs `work`. The exit status is as for `Program::run`, and 1 if `join` reports a
/// failure.
int run(int argc, const char* const* argv, const std::function<void()>& work, Options options = {});

}  // namespace troupe::rpc
