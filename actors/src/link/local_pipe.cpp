#include "link/local_pipe.hpp"

#include <array>
#include <climits>

#include <caf/io/middleman.hpp>
#include <caf/io/network/default_multiplexer.hpp>
#include <caf/io/network/event_handler.hpp>
#include <fcntl.h>
#include <unistd.h>

namespace troupe::actors {
namespace {

using FrameLength = uint16_t;

/// Open for reading too, so that a write never raises SIGPIPE. The link tells when the peer is
/// gone.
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

std::unique_ptr<LocalPipe> local_pipe_over(Descriptor in, Descriptor out) {
  return in && out ? std::make_unique<LocalPipe>(std::move(in), std::move(out)) : nullptr;
}

}  // namespace

class LocalPipe::Listener final : public caf::io::network::event_handler {
 public:
  Listener(caf::io::network::default_multiplexer& multiplexer, int descriptor,
           std::function<void()> read)
      : event_handler(multiplexer, descriptor), read_(std::move(read)) {
    activate();
  }

  void stop() {
    read_ = [] {};
    passivate();
  }

  void handle_event(caf::io::network::operation /*operation*/) override { read_(); }
  void removed_from_loop(caf::io::network::operation /*operation*/) override {}
  void graceful_shutdown() override {}

 private:
  std::function<void()> read_;
};

std::unique_ptr<LocalPipe> LocalPipe::offer(MemoryOffer& offer) {
  auto local_pipe = local_pipe_over(new_pipe(), new_pipe());
  if (local_pipe) offer.pipes = {local_pipe->in_.get(), local_pipe->out_.get()};
  return local_pipe;
}

std::unique_ptr<LocalPipe> LocalPipe::accept(const MemoryOffer& offer) {
  const auto [theirs_in, theirs_out] = offer.pipes;
  return local_pipe_over(open_pipe(offer.process, theirs_out), open_pipe(offer.process, theirs_in));
}

LocalPipe::~LocalPipe() {
  if (!listener_) return;
  listener_->stop();
  // CAF refers to it until the end of this round of events, and it then closes the descriptor.
  static_cast<void>(in_.release());
  listener_->backend().post([listener = listener_] {});
}

// A write of up to PIPE_BUF bytes is never cut short.
bool LocalPipe::try_send(std::string_view frame) const {
  if (frame.size() > PIPE_BUF - sizeof(FrameLength)) return false;
  const std::string packet = encode(static_cast<FrameLength>(frame.size())).body.append(frame);
  return ::write(out_.get(), packet.data(), packet.size()) == std::ssize(packet);
}

LocalPipe::Frames LocalPipe::take() {
  std::array<char, 1 << 16> buffer;
  for (ssize_t count = buffer.size(); count == std::ssize(buffer);) {
    count = ::read(in_.get(), buffer.data(), buffer.size());
    if (count > 0) unread_.append(buffer.data(), count);
  }
  Frames frames;
  std::string_view rest = unread_;
  for (FrameLength length = 0; rest.size() >= sizeof length;
       rest.remove_prefix(sizeof length + length)) {
    rest.copy(reinterpret_cast<char*>(&length), sizeof length);
    if (rest.size() < sizeof length + length) break;
    frames.emplace_back(rest.substr(sizeof length, length));
  }
  unread_.erase(0, unread_.size() - rest.size());
  return frames;
}

void LocalPipe::listen(caf::actor_system& system, std::function<void(Frames)> receive) {
  auto& multiplexer =
      dynamic_cast<caf::io::network::default_multiplexer&>(system.middleman().backend());
  listener_ = std::make_shared<Listener>(multiplexer, in_.get(),
                                         [this, receive = std::move(receive)] { receive(take()); });
}

}  // namespace troupe::actors
