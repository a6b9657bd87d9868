#include "net/tls.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include "troupe/tensor/error.hpp"

namespace troupe::actors {
namespace {

/// The ALPN name, agreed before certificates are shown. It tells another cluster's node from any
/// other server.
constexpr std::array<unsigned char, 7> protocol_name{6, 't', 'r', 'o', 'u', 'p', 'e'};

constexpr size_t stranger_buffer_bytes = 4 << 10;
constexpr size_t record_bytes = 16 << 10;
/// The bytes that one system call moves. They stay in the processor's cache between the copies.
constexpr size_t batch_bytes = 256 << 10;

int select_protocol(SSL* /*ssl*/, const unsigned char** chosen, unsigned char* size,
                    const unsigned char* offered, unsigned offered_size, void* /*argument*/) {
  if (!std::ranges::equal(std::span(offered, offered_size), protocol_name)) {
    return SSL_TLSEXT_ERR_ALERT_FATAL;
  }
  *chosen = &protocol_name[1];
  *size = protocol_name[0];
  return SSL_TLSEXT_ERR_OK;
}

template <class T>
std::shared_ptr<T> read_pem(const std::string& text,
                            T* (*parse)(BIO*, T**, pem_password_cb*, void*), void (*release)(T*)) {
  const std::shared_ptr<BIO> in(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
                                BIO_free);
  return {parse(in.get(), nullptr, nullptr, nullptr), release};
}

}  // namespace

TlsContext tls_context(const Credentials& credentials) {
  TlsContext context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* tls = context.get();
  const auto authority = read_pem(credentials.authority, PEM_read_bio_X509, X509_free);
  const auto certificate = read_pem(credentials.certificate, PEM_read_bio_X509, X509_free);
  const auto key = read_pem(credentials.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (tls == nullptr || SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(tls, "TLS_AES_128_GCM_SHA256") != 1 ||
      X509_STORE_add_cert(SSL_CTX_get_cert_store(tls), authority.get()) != 1 ||
      SSL_CTX_use_certificate(tls, certificate.get()) != 1 ||
      SSL_CTX_use_PrivateKey(tls, key.get()) != 1 ||
      SSL_CTX_set_alpn_protos(tls, protocol_name.data(), protocol_name.size()) != 0) {
    throw Error("OpenSSL cannot use the credentials");
  }
  SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_alpn_select_cb(tls, select_protocol, nullptr);
  SSL_CTX_set_max_cert_list(tls, 16 << 10);
  // Nothing is resumed, so every connection shows its certificate and leaves nothing behind.
  SSL_CTX_set_session_cache_mode(tls, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(tls, 0);
  return context;
}

const BIO_METHOD* TlsSession::buffers() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "troupe");
    if (made == nullptr) throw std::bad_alloc();
    BIO_meth_set_write(made, [](BIO* bio, const char* from, int size) {
      static_cast<TlsSession*>(BIO_get_data(bio))->out_.append(from, size);
      return size;
    });
    BIO_meth_set_read(made, [](BIO* bio, char* into, int size) {
      TlsSession& self = *static_cast<TlsSession*>(BIO_get_data(bio));
      const size_t count = std::min<size_t>(size, self.in_end_ - self.in_begin_);
      BIO_clear_retry_flags(bio);
      if (count == 0) {
        BIO_set_retry_read(bio);
        return -1;
      }
      std::memcpy(into, self.in_.data() + self.in_begin_, count);
      self.in_begin_ += count;
      return static_cast<int>(count);
    });
    BIO_meth_set_ctrl(made, [](BIO*, int command, long, void*) -> long {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return made;
  }();
  return method;
}

TlsSession::TlsSession(const TlsContext& context, Descriptor socket, Role role)
    : socket_(std::move(socket)), ssl_(SSL_new(context.get())), in_(stranger_buffer_bytes) {
  BIO* bio = ssl_ == nullptr ? nullptr : BIO_new(buffers());
  if (bio == nullptr) {
    SSL_free(ssl_);
    throw Error("OpenSSL cannot begin a session");
  }
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_, bio, bio);
  (role == Role::client ? SSL_set_connect_state : SSL_set_accept_state)(ssl_);
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

TlsSession::~TlsSession() { SSL_free(ssl_); }

bool TlsSession::receive() {
  std::memmove(in_.data(), in_.data() + in_begin_, in_end_ - in_begin_);
  in_end_ -= std::exchange(in_begin_, 0);
  if (in_end_ == in_.size()) return true;
  const ssize_t count = ::recv(socket(), in_.data() + in_end_, in_.size() - in_end_, 0);
  if (count <= 0) return count < 0 && errno == EAGAIN;
  in_end_ += count;
  return true;
}

void TlsSession::send() {
  if (!plain_.empty()) encrypt(std::exchange(plain_, {}));
  if (out_.empty()) return;
  const ssize_t count =
      ::send(socket(), out_.data() + out_begin_, out_.size() - out_begin_, MSG_NOSIGNAL);
  if (count >= 0) {
    out_begin_ += count;
  } else if (errno != EAGAIN) {
    ::shutdown(socket(), SHUT_RDWR);
    out_begin_ = out_.size();
  }
  if (out_begin_ > out_.size() / 2) out_.erase(0, std::exchange(out_begin_, 0));
}

bool TlsSession::speaks_troupe() const {
  const unsigned char* name = nullptr;
  unsigned size = 0;
  SSL_get0_alpn_selected(ssl_, &name, &size);
  return size > 0;
}

// OpenSSL keeps errors by thread, and would take another session's for this one's. So each call
// starts by clearing them.
bool TlsSession::handshake() {
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_);
  const int error = SSL_get_error(ssl_, result);
  send();
  if (error == SSL_ERROR_WANT_READ) return false;
  if (result == 1 && speaks_troupe()) return true;
  if (result == 1) throw Error("it runs an older version; run one version everywhere");
  if (speaks_troupe() && SSL_get_verify_result(ssl_) != X509_V_OK) {
    throw Error(
        "it is a node with other credentials; give it and this program the same --credentials "
        "folder, from one run of keygen");
  }
  throw Error("it is not a node: something else listens on that port");
}

bool TlsSession::fill(std::span<char> into, size_t& filled) {
  for (size_t count = 0; filled < into.size(); filled += count) {
    if (in_begin_ == in_end_ && SSL_pending(ssl_) == 0) return false;
    ERR_clear_error();
    if (SSL_read_ex(ssl_, &into[filled], into.size() - filled, &count) == 1) continue;
    if (SSL_get_error(ssl_, 0) == SSL_ERROR_WANT_READ) return false;
    const char* reason = ERR_reason_error_string(ERR_peek_error());
    throw Error("its connection broke off ({})", reason == nullptr ? "closed" : reason);
  }
  filled = 0;
  return true;
}

void TlsSession::write(std::span<const char> text) {
  if (plain_.size() + text.size() <= record_bytes) {
    plain_.append(text.data(), text.size());
    return;
  }
  encrypt(std::exchange(plain_, {}));
  for (size_t done = 0; done < text.size(); done += batch_bytes) {
    const size_t before = out_.size();
    encrypt(text.subspan(done, std::min(text.size() - done, batch_bytes)));
    // A backlog of more than a batch means that the socket is full.
    if (before < batch_bytes && out_.size() >= batch_bytes) send();
  }
}

void TlsSession::encrypt(std::span<const char> text) {
  ERR_clear_error();
  size_t count = 0;
  if (!text.empty() && SSL_write_ex(ssl_, text.data(), text.size(), &count) != 1) {
    ::shutdown(socket(), SHUT_RDWR);
  }
}

void TlsSession::grow_buffer() { in_.resize(batch_bytes); }

}  // namespace troupe::actors
