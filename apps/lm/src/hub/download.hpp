#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "hub/http.hpp"
#include "troupe/lm/hub.hpp"

namespace troupe::lm {

struct RemoteFile {
  std::string name;
  std::string url;
  std::string etag;             ///< For a large file, its SHA-256.
  std::optional<int64_t> size;  ///< Some mirrors do not tell.
};

/// The file's host refuses it, or all retries are used up.
class DownloadFailed : public Error {
 public:
  using Error::Error;
};

/// Makes `blob` a verified copy of `file`, unless it is there already. It resumes what an earlier
/// attempt left, and waits for any other process that holds `lock`.
void download(HttpClient& http, const Hub& hub, const RemoteFile& file,
              const std::filesystem::path& blob, const std::filesystem::path& lock);

}  // namespace troupe::lm
