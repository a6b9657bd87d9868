#pragma once

// Mutual TLS 1.3 over non-blocking sockets.
//
// CAF's own module reads the credentials again for each connection, leaves a stranger in its broker
// for as long as it likes, reports no cause, and takes five system calls for each 16 KB.

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <openssl/bio.h>

#include "net/credentials.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::actors {

/// What all of a node's sessions share. Any thread may use it.
using TlsContext = std::shared_ptr<SSL_CTX>;

TlsContext tls_context(const Credentials& credentials);

/// One connection. Only `receive` and `send` touch the socket, so many records share a system call.
/// Nothing blocks. An `Error` gives only the cause, in words for whoever dialled.
class TlsSession {
 public:
  enum class Role : uint8_t { client, server };

  TlsSession(const TlsContext& context, Descriptor socket, Role role);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  int socket() const { return socket_.get(); }

  /// Takes in a bufferful from the socket. Returns false if the connection has ended.
  bool receive();
  /// Gives the socket as much as it takes. A failure is left for `receive` to find.
  void send();
  bool has_unsent() const { return !out_.empty(); }

  /// Goes on with the handshake. Returns true once the other end has shown the cluster's key.
  bool shake_hands();
  /// Decrypts what has been received, and returns how many bytes it gave.
  size_t read(std::span<char> into);
  /// Encrypts all of it, and sends what it can.
  void write(std::span<const char> text);

  /// Trades the small buffer that anyone is given for one that suits tensors.
  void widen();

 private:
  static const BIO_METHOD* buffers();
  bool speaks_troupe() const;

  Descriptor socket_;
  SSL* ssl_;
  std::vector<char> in_;
  size_t in_begin_ = 0;
  size_t in_end_ = 0;
  std::string out_;
  size_t out_begin_ = 0;
};

}  // namespace troupe::actors
