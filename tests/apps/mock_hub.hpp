#pragma once

#include <filesystem>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "troupe/tensor/file.hpp"

namespace troupe::test {

/// Serves a folder on loopback as the model org/name, in the way of the Hugging Face Hub. It sends
/// a request for weights on to a store, which has a port of its own.
class MockHub {
 public:
  struct Behaviour {
    std::string commit = std::string(40, 'a');
    std::string token;             ///< If there is one, the model is gated.
    size_t most_bytes = SIZE_MAX;  ///< The store hangs up after this many.
    bool takes_ranges = true;
    bool damages = false;
    bool loses_files = false;     ///< The store answers 404.
    std::string branch = "main";  ///< As a URL spells it.
    bool tells_lengths = true;
    /// The Hub answers the next requests with these statuses. A 429 asks for a second's wait.
    std::vector<int> statuses;
    std::string busy_file;   ///< The next request for it gets a 503.
    bool cuts_once = false;  ///< The next small file is cut short.
  };

  explicit MockHub(std::filesystem::path folder);
  MockHub(const MockHub&) = delete;
  MockHub& operator=(const MockHub&) = delete;
  ~MockHub();

  const std::string& endpoint() const { return hub_.url; }
  void behave(const Behaviour& behaviour);
  /// The requests, with their headers, since the last call.
  std::vector<std::string> take_requests();

 private:
  struct Listener {
    Listener();
    Descriptor socket;
    std::string url;
  };

  void serve(const Listener& listener);
  std::string answer_as_hub(const std::string& request, const std::string& path);
  std::string answer_as_store(const std::string& request, const std::string& path) const;

  std::filesystem::path folder_;
  std::mutex mutex_;
  Behaviour behaviour_;
  std::vector<std::string> requests_;
  Listener hub_, store_;
  std::jthread hub_thread_, store_thread_;
};

}  // namespace troupe::test
