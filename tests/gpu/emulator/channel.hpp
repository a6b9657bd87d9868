#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace troupe::emulator {

struct Message {
  enum class Kind : uint8_t {
    data,   ///< What a send brings.
    ready,  ///< A receive has started.
    term,   ///< One rank's part of an all-reduce.
    hello,
    probe
  };

  struct Header {
    Kind kind = Kind::data;
    Kind awaited = Kind::data;  ///< A probe asks whether message `number` of this kind was sent.
    uint16_t hops = 0;
    uint32_t padding = 0;
    uint64_t number = 0;  ///< In a hello, the sender's device.
    uint64_t origin = 0;  ///< The exchange that sent a probe on its way.
    uint64_t bytes = 0;
  } header;
  std::string payload;
};

/// Messages to and from one other rank, over a Unix socket that has no file. Nothing here blocks.
class Channel {
 public:
  Channel() = default;
  explicit Channel(int socket) : socket_(socket) {}
  Channel(Channel&& other) noexcept { *this = std::move(other); }
  Channel& operator=(Channel&& other) noexcept;
  ~Channel();

  static Channel listen(const std::string& name);
  /// These give a channel that is not open if there is nobody yet.
  static Channel connect(const std::string& name);
  Channel accept() const;

  bool is_open() const { return socket_ >= 0; }
  void post(Message message);
  /// Tells whether all that was posted has left.
  bool flush();
  std::optional<Message> take();

 private:
  int socket_ = -1;
  std::string out_, in_;
};

}  // namespace troupe::emulator
