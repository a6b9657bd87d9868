#include "server/http_server.hpp"

#include <httplib.h>
#include <poll.h>

#include "console/progress.hpp"
#include "server/api_error.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::cli {
namespace {

using httplib::Request;
using httplib::Response;

constexpr size_t most_body_bytes = 4 << 20;
/// How often a request that has no news checks that its client is still there.
constexpr std::chrono::milliseconds client_poll(100);
constexpr auto json_type = "application/json";
constexpr auto chat_route = "/v1/chat/completions";
constexpr auto completions_route = "/v1/completions";

std::unique_ptr<httplib::Server> make_server(const AccessFlags& flags) {
  if (flags.certificate.empty() != flags.private_key.empty()) {
    throw InputError("--tls-cert and --tls-key go together");
  }
  if (flags.certificate.empty()) return std::make_unique<httplib::Server>();
  // These name a file that cannot be read.
  const InputFile certificate(flags.certificate);
  const InputFile private_key(flags.private_key);
  auto server =
      std::make_unique<httplib::SSLServer>(flags.certificate.c_str(), flags.private_key.c_str());
  if (!server->is_valid() || SSL_CTX_check_private_key(server->ssl_context()) != 1) {
    throw InputError("{} and {} are not a certificate and its unencrypted key, in PEM",
                     flags.certificate.string(), flags.private_key.string());
  }
  SSL_CTX_set_min_proto_version(server->ssl_context(), TLS1_2_VERSION);
  return server;
}

/// Returns the listening socket.
int bind_server(httplib::Server& server, const HostPort& address) {
  int listener = -1;
  // The library's own options would let a second server share the port unnoticed.
  server.set_socket_options([&listener](int socket) {
    const int on = 1;
    ::setsockopt(listener = socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  errno = 0;
  if (!server.bind_to_port(address.host, address.port)) {
    throw InputError("cannot listen on {}: {}", address,
                     listener < 0 ? "there is no such host" : system_message(errno));
  }
  server.set_socket_options(nullptr);
  ::listen(listener, SOMAXCONN);  // The library's backlog of 5 would stall a burst for seconds.
  return listener;
}

HostPort bound_address(int listener) {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getsockname(listener, address, &size) != 0 ||
      ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    throw Error("cannot tell where the server listens: {}", system_message(errno));
  }
  return {host.data(), static_cast<uint16_t>(std::stoi(port.data()))};
}

/// For the exception that is being handled.
ApiError logged_error() {
  ApiError error = ApiError::current();
  if (error.status() >= 500) say(printable(fmt::format("a request has failed: {}", error.what())));
  return error;
}

void send_error(Response& response, const ApiError& error) {
  response.status = error.status();
  if (error.status() == 429) response.set_header("Retry-After", "1");
  if (error.status() == 401) response.set_header("WWW-Authenticate", "Bearer");
  response.set_content(error.json(), json_type);
}

/// The limit holds for the body as it is decoded, so also for chunks and compression.
std::string read_body(const Request& request, const Response& response,
                      const httplib::ContentReader& reader) {
  if (request.is_multipart_form_data()) throw InputError("the body must be JSON, and not a form");
  std::string body;
  const bool is_whole = reader([&](const char* data, size_t size) {
    return body.append(data, size).size() <= most_body_bytes;
  });
  if (body.size() > most_body_bytes || response.status == 413) {
    throw ApiError({413}, fmt::format("the body is over {} MiB", most_body_bytes >> 20));
  }
  if (!is_whole) throw InputError("the body is incomplete, or cannot be decoded");
  return body;
}

/// The library looks for the end of the socket's bytes, but TLS's closing alert comes before that.
bool has_left_tls(const SSL* tls) {
  if (tls == nullptr) return false;
  pollfd socket{.fd = SSL_get_fd(tls), .events = POLLRDHUP};
  return ::poll(&socket, 1, 0) > 0;
}

/// Returns false to drop the connection.
bool send_news(Completion& completion, httplib::DataSink& sink) {
  const auto send = [&](const std::string& text) {
    return text.empty() ? sink.is_writable() : sink.write(text.data(), text.size());
  };
  try {
    if (!send(completion.take_output())) return false;
    if (completion.is_finished()) sink.done();
    completion.advance(client_poll);
    return true;
  } catch (...) {
    // The status has gone out, so only a stream can still say what has happened.
    const ApiError error = logged_error();
    if (!completion.streams()) return false;
    send(completion.take_output() + "data: " + error.json() + "\n\n");
    sink.done();
    return true;
  }
}

// Even a whole answer is sent as a stream, since only that can tell when its client has left.
void send_completion(const Request& request, Response& response,
                     const std::shared_ptr<Completion>& completion) {
  // What fails at the first token still gets a status of its own.
  completion->advance(5 * client_poll);
  response.status = 200;
  response.set_header("Cache-Control", "no-store");
  response.set_chunked_content_provider(
      completion->streams() ? "text/event-stream" : json_type,
      [completion, tls = request.ssl](size_t, httplib::DataSink& sink) {
        return !has_left_tls(tls) && send_news(*completion, sink);
      });
}

/// The body for a GET; empty for a route that has a handler. Throws for any other request.
std::string fixed_answer(const Request& request, const Api& api, int64_t started) {
  using Json = nlohmann::ordered_json;
  const Json model{
      {"id", api.model_name}, {"object", "model"}, {"created", started}, {"owned_by", "troupe"}};
  Json body;
  if (request.path == "/v1/models") body = {{"object", "list"}, {"data", Json::array({model})}};
  if (request.path == "/v1/models/" + api.model_name) body = model;
  if (request.path == "/health") body = {{"status", "ok"}, {"sequences", api.unfinished()}};
  if (body.is_null() && request.path != chat_route && request.path != completions_route) {
    throw ApiError({404, "unknown_url"},
                   fmt::format("there is no {}; this server has {}, {} and /v1/models",
                               request.path.substr(0, 100), chat_route, completions_route));
  }
  const char* method = body.is_null() ? "POST" : "GET";
  if (request.method != method)
    throw ApiError({405}, fmt::format("{} takes {}", request.path, method));
  return body.is_null() ? "" : body.dump();
}

}  // namespace

HttpServer::HttpServer(const AccessFlags& flags)
    : server_(make_server(flags)),
      socket_(bind_server(*server_, flags.address)),
      access_(flags, bound_address(socket_).host),
      url_(fmt::format("{}://{}/v1", flags.certificate.empty() ? "http" : "https",
                       HostPort{flags.address.host, bound_address(socket_).port})) {}

HttpServer::~HttpServer() = default;

void HttpServer::run(const Api& api, int64_t connections, const Event& failure) {
  using enum httplib::Server::HandlerResponse;
  // NOLINTNEXTLINE(cppcoreguidelines-owning-memory): the library deletes it.
  server_->new_task_queue = [connections] { return new httplib::ThreadPool(connections); };
  // The unread body of a refused request would otherwise pass for the next request.
  server_->set_keep_alive_max_count(1);
  server_->set_tcp_nodelay(true);
  server_->set_payload_max_length(most_body_bytes);
  // This runs before any body is read.
  server_->set_pre_routing_handler(
      [&, started = std::time(nullptr)](const Request& request, Response& response) {
        access_.check(request.get_header_value("Authorization"), request.get_header_value("Host"),
                      request.get_header_value("Origin"));
        const std::string body = fixed_answer(request, api, started);
        if (body.empty()) return Unhandled;
        response.set_content(body, json_type);
        return Handled;
      });
  for (const Endpoint endpoint : {Endpoint::chat, Endpoint::completions}) {
    server_->Post(endpoint == Endpoint::chat ? chat_route : completions_route,
                  [&api, endpoint](const Request& request, Response& response,
                                   const httplib::ContentReader& reader) {
                    send_completion(request, response,
                                    api.complete(endpoint, read_body(request, response, reader)));
                  });
  }
  server_->set_exception_handler(
      [](const Request&, Response& response, const std::exception_ptr& error) {
        try {
          std::rethrow_exception(error);
        } catch (...) {
          send_error(response, logged_error());
        }
      });
  server_->set_error_handler(httplib::Server::Handler([](const Request&, Response& response) {
    if (response.body.empty())
      send_error(response, {{response.status}, "the request is malformed"});
  }));

  failure.then([server = server_.get()](const std::exception_ptr&) { server->stop(); });
  server_->listen_after_bind();
  if (failure.is_complete()) failure.wait();
  throw Error("the server can no longer accept connections: {}", system_message(errno));
}

}  // namespace troupe::cli
