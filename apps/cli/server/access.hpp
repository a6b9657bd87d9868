#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "troupe/actors/program.hpp"

namespace troupe::cli {

/// Where a server listens, and whom it answers.
struct AccessFlags {
  HostPort address{"127.0.0.1", 8000};
  std::filesystem::path key_file, certificate, private_key;
  bool insecure = false;

  void add_to(Command& command);
};

/// Decides which requests a server takes, from their headers alone.
class Access {
 public:
  /// `bound_host` is the numeric address that the server has. Throws an `InputError` if the flags
  /// would leave a server open on any other than loopback, and do not say that this is meant.
  Access(const AccessFlags& flags, const std::string& bound_host);

  /// Takes those three headers, or empty strings. Throws an `ApiError` to refuse the request.
  void check(std::string_view authorization, std::string_view host, std::string_view origin) const;

 private:
  std::string key_;
  std::string own_name_;
  bool is_for_this_machine_;
};

}  // namespace troupe::cli
