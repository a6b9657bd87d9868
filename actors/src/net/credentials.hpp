#pragma once

#include <filesystem>
#include <string>

namespace troupe {

/// A node's certificate and key, and the authority of its peers, as PEM text. All nodes of a
/// cluster hold the same credentials, and whoever holds them can run code on those nodes.
struct Credentials {
  std::string authority;
  std::string certificate;
  std::string key;

  /// Reads a folder that `create` wrote. Throws an `InputError` if a file is missing or damaged, or
  /// if other users can read the key. An empty path means `default_folder`, made at first use.
  static Credentials load(const std::filesystem::path& folder = {});

  /// Makes a new cluster's credentials in `folder`, whole or not at all, and readable by the user
  /// alone. Returns false, and changes nothing, if the folder already holds anything.
  [[nodiscard]] static bool create(const std::filesystem::path& folder);

  /// troupe/credentials under $XDG_CONFIG_HOME, or else under ~/.config.
  static std::filesystem::path default_folder();
};

}  // namespace troupe
