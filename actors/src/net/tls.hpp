#pragma once

// Mutual TLS 1.3 over non-blocking sockets.
//
// The TLS streams of CAF and Asio make a system call or more for each record of 16 KB. This class
// moves 256 KB with one.

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <openssl/bio.h>

#include "net/credentials.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::actors {

/// The settings and credentials that a node's sessions share. Any thread may use it.
using TlsContext = std::shared_ptr<SSL_CTX>;

TlsContext tls_context(const Credentials& credentials);

/// One connection. Nothing blocks. An `Error` gives only the cause, worded for the dialler.
class TlsSession {
 public:
  enum class Role : uint8_t { client, server };

  TlsSession(const TlsContext& context, Descriptor socket, Role role);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  int socket() const { return socket_.get(); }

  /// Reads a bufferful from the socket. Returns false if the connection has ended.
  bool receive();
  /// Gives the socket as much as it takes of what has been written. `receive` reports a failure.
  void send();
  bool has_unsent() const { return !out_.empty(); }

  /// Continues the handshake. Returns true once the other end has shown the cluster's key.
  bool handshake();
  /// Decrypts received bytes into `into`, after the first `filled`. Returns true once it is full,
  /// and then resets `filled`.
  bool fill(std::span<char> into, size_t& filled);
  /// Queues `text`. Call `send` after the last write.
  void write(std::span<const char> text);

  /// Replaces the small receive buffer that a stranger gets with one that suits tensors.
  void grow_buffer();

 private:
  static const BIO_METHOD* buffers();
  bool speaks_troupe() const;
  void encrypt(std::span<const char> text);

  Descriptor socket_;
  SSL* ssl_;
  std::vector<char> in_;
  size_t in_begin_ = 0;
  size_t in_end_ = 0;
  std::string plain_;  // Small writes gather here, to share a record.
  std::string out_;
  size_t out_begin_ = 0;
};

}  // namespace troupe::actors
