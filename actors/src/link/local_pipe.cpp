#include "link/local_pipe.hpp"

#include <array>
#include <climits>

#include <fcntl.h>
#include <unistd.h>

namespace troupe::actors {
namespace {

using FrameLength = uint16_t;

/// Opens both ends, so that a write never raises SIGPIPE. The connection tells of a lost peer.
Descriptor open_pipe(int process, int descriptor) {
  const std::string path = fmt::format("/proc/{}/fd/{}", process, descriptor);
  return Descriptor(::open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
}

Descriptor new_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return Descriptor();
  const Descriptor read_end(ends[0]);
  const Descriptor write_end(ends[1]);
  return open_pipe(::getpid(), read_end.get());
}

SameHostChannel channel_of(std::unique_ptr<Transport> memory, Descriptor in, Descriptor out) {
  if (!memory || !in || !out) return {};
  return {std::move(memory), std::make_unique<LocalPipe>(std::move(in), std::move(out))};
}

}  // namespace

SameHostChannel SameHostChannel::offer(MemoryOffer& offer) {
  auto memory = offer_shared_memory(offer);
  Descriptor in = new_pipe();
  Descriptor out = new_pipe();
  offer.pipes = {out.get(), in.get()};
  return channel_of(std::move(memory), std::move(in), std::move(out));
}

SameHostChannel SameHostChannel::accept(const MemoryOffer& offer) {
  auto memory = accept_shared_memory(offer);
  if (!memory) return {};  // The offer's numbers may then mean some other process's files.
  return channel_of(std::move(memory), open_pipe(offer.process, offer.pipes[0]),
                    open_pipe(offer.process, offer.pipes[1]));
}

// A write of up to PIPE_BUF bytes is never cut short.
bool LocalPipe::try_send(std::string_view frame) const {
  if (frame.size() > PIPE_BUF - sizeof(FrameLength)) return false;
  std::string packet = encode(static_cast<FrameLength>(frame.size())).body;
  packet += frame;
  return ::write(out_.get(), packet.data(), packet.size()) == std::ssize(packet);
}

void LocalPipe::drain(const Receive& receive) {
  std::array<char, 1 << 16> buffer;
  for (ssize_t count = buffer.size(); count == std::ssize(buffer);) {
    count = ::read(in_.get(), buffer.data(), buffer.size());
    if (count > 0) unread_.append(buffer.data(), count);
  }
  std::string_view rest = unread_;
  for (FrameLength length = 0; rest.size() >= sizeof length;
       rest.remove_prefix(sizeof length + length)) {
    rest.copy(reinterpret_cast<char*>(&length), sizeof length);
    if (rest.size() < sizeof length + length) break;
    receive(std::string(rest.substr(sizeof length, length)));
  }
  unread_.erase(0, unread_.size() - rest.size());
}

void LocalPipe::listen(EventLoop& loop, Receive receive) {
  watcher_.emplace(loop, in_.get(), [this, receive = std::move(receive)](IoWatcher::Ready ready) {
    drain(receive);
    watcher_->await(ready);
  });
  watcher_->await(IoWatcher::Ready::to_read);
}

}  // namespace troupe::actors
