#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "troupe/tensor/error.hpp"

namespace troupe::lm {

/// No response came, or it broke off, or it was of no use.
class TransferError : public Error {
 public:
  using Error::Error;
};

/// A retry may succeed: the connection broke or stalled, or the status was 408, 429 or 5xx.
class TransientError : public TransferError {
 public:
  TransientError(const std::string& message, std::chrono::seconds retry_after)
      : TransferError("{}", message), retry_after_(retry_after) {}

  /// What the server asked for; 0 if it did not say.
  std::chrono::seconds retry_after() const { return retry_after_; }

 private:
  std::chrono::seconds retry_after_;
};

/// Makes HTTP requests, one at a time, and follows redirects. The token goes only to the host that
/// a request names, and never to a host that the request is redirected to.
class HttpClient {
 public:
  /// Gets a successful answer's bytes, with their position in the file.
  using Sink = std::function<void(int64_t position, std::string_view bytes)>;

  explicit HttpClient(const std::string& token);

  /// Both return the status. `get` asks for the bytes from `first` on, but may be sent them all.
  int head(const std::string& url, std::chrono::seconds timeout);
  int get(const std::string& url, int64_t first, std::chrono::seconds stall_timeout,
          const Sink& sink);

  /// `header` looks in the last response, and `earliest_header` in the first response of the
  /// redirect chain that has that header.
  std::optional<std::string> header(const char* name) const;
  std::optional<std::string> earliest_header(const char* name) const;

  /// Whether the last answer came from another server than that of `url`.
  bool was_sent_away_from(std::string_view url) const;

  /// `text` as one part of a URL's path, or as several if it `keeps_slashes`.
  std::string escape(const std::string& text, bool keeps_slashes = false) const;

 private:
  int perform(const std::string& url, std::chrono::seconds timeout);

  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace troupe::lm
