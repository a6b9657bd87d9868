#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <stop_token>

#include "troupe/actors/address.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {

class ActiveJobs;
class Exchange;
class Links;

struct NodeOptions {
  /// A folder; by default the user's own, which is made at first use.
  std::filesystem::path credentials;
  /// The thread budget of a stream for which none is given. With 0 that is 1, and a pipeline's
  /// stage takes its share of the machine's cores.
  int threads = 0;
  /// Whether tensors may use shared memory, rather than TLS, to reach a peer on the same host.
  bool shared_memory = true;
  /// How long connecting may take, and how long a peer may be silent before it counts as lost.
  std::chrono::milliseconds patience = std::chrono::seconds(10);
  /// The most that one message's tensors may hold. A larger one is refused before it is allocated.
  int64_t max_message_bytes = int64_t{16} << 30;
  /// Where a node keeps the frozen weights that it has been sent; by default troupe/weights under
  /// $XDG_CACHE_HOME or ~/.cache. Those that were used longest ago make room for new ones.
  std::filesystem::path cache_folder;
  int64_t cache_bytes = 20'000'000'000;
};

/// One process's actor system, with its links to other nodes. Every link is mutual TLS. Any thread
/// may call it. Its destructor ends its actors, after the jobs that they are running.
class Node {
 public:
  /// Throws an `InputError` if the credentials are missing or damaged.
  explicit Node(const NodeOptions& options = {});
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  NodeId id() const;
  const NodeOptions& options() const;

  /// Accepts links from now on. Port 0 takes a free one; the result tells which.
  HostPort listen(const HostPort& address);

  /// Links to the node at `address`, unless it is linked already. Blocks, within the patience.
  /// Throws a `NodeError` if it is out of reach, has other credentials or runs another program.
  ///
  /// A link that either end has lost is made anew, and a failure leaves nothing behind, so it may
  /// be tried again and again. It fails at once when `stop` is requested, or when the node ends.
  NodeId connect(const HostPort& address, const std::stop_token& stop = {});

  /// An asynchronous stream: an actor with a thread of its own. 0 threads takes the node's.
  StreamPtr new_stream(int threads = 0, Device device = {});
  /// The threads for one of `stages` stages on this machine: the node's setting, or a fair share.
  int stage_threads(int stages) const;

  // These are Troupe's own, and not part of the compatibility promise.

  Exchange& exchange();
  ActiveJobs& active_jobs();
  Links& links();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace troupe
