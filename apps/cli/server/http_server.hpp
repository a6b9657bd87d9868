#pragma once

#include <functional>
#include <memory>

#include "server/access.hpp"
#include "server/completion.hpp"

namespace httplib {
class Server;
}

namespace troupe::cli {

/// What a server's routes do. Any thread calls these, and they may throw.
struct Api {
  std::string model_name;
  std::function<std::shared_ptr<Completion>(Endpoint, const std::string& body)> complete;
  std::function<int64_t()> unfinished;
};

/// OpenAI's routes, over HTTP or HTTPS. Each connection has a thread, and carries one request.
class HttpServer {
 public:
  /// Takes its port at once, so that a mistake shows before a model is loaded.
  explicit HttpServer(const AccessFlags& flags);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  /// Such as "http://127.0.0.1:8000/v1".
  const std::string& url() const { return url_; }
  /// Answers requests until `failure` completes, and throws its error.
  void run(const Api& api, int64_t connections, const Event& failure);

 private:
  std::unique_ptr<httplib::Server> server_;
  int socket_ = -1;
  Access access_;
  std::string url_;
};

}  // namespace troupe::cli
