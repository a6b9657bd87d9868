#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "link/transport.hpp"
#include "net/event_loop.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::actors {

/// A pipe each way between two endpoints on one host, for small frames. They skip encryption and
/// the TCP stack.
///
/// The pipes have no name. They are offered over the authenticated link and opened as shared memory
/// is, which only the same user can do. Call this class on the network thread alone.
class LocalPipe {
 public:
  using Receive = std::function<void(std::string frame)>;

  LocalPipe(Descriptor in, Descriptor out) : in_(std::move(in)), out_(std::move(out)) {}

  /// Sends all of `frame`, or else none of it: if it is too large, or the pipe is full.
  bool try_send(std::string_view frame) const;
  /// Hands `receive` the frames that have arrived. It does not wait.
  void drain(const Receive& receive);
  /// From now on, hands `receive` the frames as they come.
  void listen(EventLoop& loop, Receive receive);

 private:
  Descriptor in_;
  Descriptor out_;
  std::string unread_;
  std::optional<IoWatcher> watcher_;
};

/// What two nodes on one host share. It has both parts or neither.
struct SameHostChannel {
  std::unique_ptr<Transport> memory;
  std::unique_ptr<LocalPipe> local_pipe;

  /// Both return an empty channel if they cannot open it, as when the offer is from another host.
  static SameHostChannel offer(MemoryOffer& offer);
  static SameHostChannel accept(const MemoryOffer& offer);
};

}  // namespace troupe::actors
