#include "net/credentials.hpp"

#include <cstdlib>
#include <memory>
#include <random>

#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <pwd.h>
#include <unistd.h>

#include "troupe/tensor/error.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe {
namespace {

namespace fs = std::filesystem;

constexpr auto authority_file = "authority.pem";
constexpr auto certificate_file = "certificate.pem";
constexpr auto key_file = "key.pem";
constexpr int64_t largest_file = 1 << 20;

template <auto Free>
struct Freed {
  void operator()(auto* object) const { Free(object); }
};
using Buffer = std::unique_ptr<BIO, Freed<BIO_free>>;
using Certificate = std::unique_ptr<X509, Freed<X509_free>>;
using Extension = std::unique_ptr<X509_EXTENSION, Freed<X509_EXTENSION_free>>;
using Key = std::unique_ptr<EVP_PKEY, Freed<EVP_PKEY_free>>;

void expect(bool succeeded) {
  if (!succeeded) throw Error("OpenSSL could not make credentials");
}

Key new_key() {
  Key key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"));
  expect(key != nullptr);
  return key;
}

/// A certificate for `key`, from `issuer`; without an issuer, it is self-signed. It is valid at
/// any date, so that clocks need not agree and no long job outlives it.
Certificate certify(const std::string& name, const Key& key, X509* issuer, const Key& signer) {
  Certificate certificate(X509_new());
  X509* self = certificate.get();
  const Extension role(X509V3_EXT_conf_nid(nullptr, nullptr, NID_basic_constraints,
                                           issuer == nullptr ? "critical,CA:TRUE" : "CA:FALSE"));
  const auto* text = reinterpret_cast<const unsigned char*>(name.c_str());
  expect(self != nullptr && role != nullptr && X509_set_version(self, X509_VERSION_3) == 1 &&
         ASN1_INTEGER_set(X509_get_serialNumber(self), issuer == nullptr ? 1 : 2) == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notBefore(self), "19700101000000Z") == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notAfter(self), "99991231235959Z") == 1 &&
         X509_NAME_add_entry_by_txt(X509_get_subject_name(self), "CN", MBSTRING_ASC, text, -1, -1,
                                    0) == 1 &&
         X509_set_issuer_name(self, X509_get_subject_name(issuer == nullptr ? self : issuer)) ==
             1 &&
         X509_set_pubkey(self, key.get()) == 1 && X509_add_ext(self, role.get(), -1) == 1 &&
         X509_sign(self, signer.get(), nullptr) > 0);
  return certificate;
}

std::string to_pem(const auto& write) {
  const Buffer buffer(BIO_new(BIO_s_mem()));
  expect(buffer != nullptr && write(buffer.get()) == 1);
  std::string text(BIO_ctrl_pending(buffer.get()), '\0');
  BIO_read(buffer.get(), text.data(), static_cast<int>(text.size()));
  return text;
}

// The authority's key is dropped, so nobody can ever certify another key for this cluster.
Credentials generate() {
  const std::string cluster = fmt::format("troupe {:08x}", std::random_device()());
  const Key signer = new_key();
  const Key key = new_key();
  const Certificate authority = certify(cluster, signer, nullptr, signer);
  const Certificate certificate = certify(cluster + " node", key, authority.get(), signer);
  return {to_pem([&](BIO* out) { return PEM_write_bio_X509(out, authority.get()); }),
          to_pem([&](BIO* out) { return PEM_write_bio_X509(out, certificate.get()); }),
          to_pem([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

template <class Owner>
Owner from_pem(const std::string& text, auto read, const fs::path& path) {
  const Buffer buffer(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  Owner object(read(buffer.get(), nullptr, no_passphrase, nullptr));
  if (!object) throw InputError("{} is damaged, or is not unencrypted PEM", path.string());
  return object;
}

void check(const Credentials& credentials, const fs::path& folder) {
  const auto authority =
      from_pem<Certificate>(credentials.authority, PEM_read_bio_X509, folder / authority_file);
  const auto certificate =
      from_pem<Certificate>(credentials.certificate, PEM_read_bio_X509, folder / certificate_file);
  const auto key = from_pem<Key>(credentials.key, PEM_read_bio_PrivateKey, folder / key_file);
  if (X509_check_private_key(certificate.get(), key.get()) != 1 ||
      X509_verify(certificate.get(), X509_get0_pubkey(authority.get())) != 1) {
    throw InputError("the files in {} belong to different clusters; copy the whole folder",
                     folder.string());
  }
  const auto shared = fs::perms::group_all | fs::perms::others_all;
  if ((fs::status(folder / key_file).permissions() & shared) != fs::perms::none) {
    throw InputError("other users have access to {}; give it the mode 600",
                     (folder / key_file).string());
  }
}

std::string read(const fs::path& path) {
  const InputFile file(path);
  return file.read(0, std::min(file.size(), largest_file));
}

void write(const fs::path& path, std::string_view text) {
  AtomicFile file(path, 0600);
  file.write(text);
  file.commit();
}

}  // namespace

Credentials Credentials::load(const fs::path& folder) {
  if (folder.empty()) {
    static_cast<void>(create(default_folder()));
    return load(default_folder());
  }
  Credentials credentials{read(folder / authority_file), read(folder / certificate_file),
                          read(folder / key_file)};
  check(credentials, folder);
  return credentials;
}

// The files are written into a private draft folder, and renaming that fails if the target holds
// anything. So of several processes that start at once, one wins and all use its credentials.
bool Credentials::create(const fs::path& folder) {
  const fs::path target = (fs::absolute(folder) / "").lexically_normal().parent_path();
  std::error_code error;
  if (fs::exists(target, error) &&
      !(fs::is_directory(target, error) && fs::is_empty(target, error))) {
    return false;
  }
  fs::create_directories(target.parent_path(), error);
  std::string draft = target.string() + ".XXXXXX";
  if (error || ::mkdtemp(draft.data()) == nullptr) {
    throw Error("cannot make credentials in {}: {}", target.string(),
                error ? error.message() : system_message(errno));
  }

  try {
    const Credentials credentials = generate();
    write(fs::path(draft) / authority_file, credentials.authority);
    write(fs::path(draft) / certificate_file, credentials.certificate);
    write(fs::path(draft) / key_file, credentials.key);
    fs::rename(draft, target);
    return true;
  } catch (const std::exception&) {
    fs::remove_all(draft, error);
    if (fs::exists(target / key_file, error)) return false;
    throw;
  }
}

fs::path Credentials::default_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value == nullptr ? "" : value);
  };
  fs::path config = variable("XDG_CONFIG_HOME");
  if (!config.is_absolute()) {
    fs::path home = variable("HOME");
    if (const passwd* user = home.empty() ? ::getpwuid(::getuid()) : nullptr) home = user->pw_dir;
    if (home.empty()) throw InputError("HOME is not set; set it, or pass --credentials");
    config = home / ".config";
  }
  return config / "troupe" / "credentials";
}

}  // namespace troupe
