#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace troupe::lm {

/// Downloads models from the Hugging Face Hub, into the cache that Hugging Face's own tools use.
/// Several threads and processes may download at once, the same model too.
struct Hub {
  /// Which files to fetch. Where a model has both an adapter and full weights, `all` fetches the
  /// adapter, and `base` the full weights.
  enum class Part : uint8_t { all, base, without_weights };
  /// The oldest models also go by a NAME alone, such as "gpt2".
  enum class Organization : uint8_t { required, optional };

  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  /// How long to wait for the answer about a file, and in a download for the next bytes.
  std::chrono::seconds answer_timeout{10};
  std::chrono::seconds stall_timeout{10};
  /// Called often while a file comes in, and once with `done` equal to `size`, on the thread that
  /// called `locate`.
  std::function<void(const std::string& file, int64_t done, int64_t size)> on_progress;
  /// Gets a line for the user when a busy Hub makes `locate` wait, or a cached copy stands in.
  std::function<void(const std::string& line)> on_notice;
  /// Gets a whole model's config.json before its weights are fetched, and may refuse it by
  /// throwing.
  std::function<void(const std::filesystem::path& config)> before_weights;

  /// As the HF_* variables say.
  static Hub from_environment();

  /// Returns `model` itself if it is a local folder. Otherwise `model` is ORG/NAME or
  /// ORG/NAME@REVISION, and this returns its folder in the cache, after fetching any missing files.
  /// If the Hub cannot be reached or refuses, or the cache cannot be written, a whole copy in the
  /// cache is used.
  ///
  /// A model that does not exist, or may not be read, is an `InputError`. A download that fails, or
  /// a cache that cannot be written, is an `Error`.
  std::filesystem::path locate(const std::string& model, Part part = Part::all,
                               Organization organization = Organization::required) const;
};

}  // namespace troupe::lm
