#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <caf/actor_system.hpp>

#include "link/transport.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::actors {

/// A pipe each way between two endpoints on one host, for small frames. A frame through here is
/// neither encrypted nor taken through the TCP stack.
///
/// The pipes have no name. They are offered over the authenticated link and opened as shared memory
/// is, which only the same user can do. Call it on the network's thread alone.
class LocalPipe {
 public:
  using Frames = std::vector<std::string>;

  /// Both give null where that cannot be had. `accept` is for an offer whose memory was accepted.
  static std::unique_ptr<LocalPipe> offer(MemoryOffer& offer);
  static std::unique_ptr<LocalPipe> accept(const MemoryOffer& offer);

  LocalPipe(Descriptor in, Descriptor out) : in_(std::move(in)), out_(std::move(out)) {}
  LocalPipe(const LocalPipe&) = delete;
  LocalPipe& operator=(const LocalPipe&) = delete;
  ~LocalPipe();

  /// Sends all of `frame`, or else none of it: if it is too large, or the pipe is full.
  bool try_send(std::string_view frame) const;
  /// What has come, without waiting.
  Frames take();
  /// From now on, hands `receive` the frames as they come.
  void listen(caf::actor_system& system, std::function<void(Frames)> receive);

 private:
  class Listener;

  Descriptor in_;
  Descriptor out_;
  std::string unread_;
  std::shared_ptr<Listener> listener_;
};

/// What two nodes on one host share. It has both parts or neither.
struct SameHostChannel {
  std::unique_ptr<Transport> memory;
  std::unique_ptr<LocalPipe> local_pipe;

  static SameHostChannel offer(MemoryOffer& offer) {
    auto memory = offer_shared_memory(offer);
    auto local_pipe = memory ? LocalPipe::offer(offer) : nullptr;
    return {local_pipe ? std::move(memory) : nullptr, std::move(local_pipe)};
  }

  static SameHostChannel accept(const MemoryOffer& offer) {
    auto memory = accept_shared_memory(offer);
    auto local_pipe = memory ? LocalPipe::accept(offer) : nullptr;
    return {local_pipe ? std::move(memory) : nullptr, std::move(local_pipe)};
  }
};

}  // namespace troupe::actors
