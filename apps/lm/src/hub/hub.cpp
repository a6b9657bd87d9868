// In the cache, a model is the folder models--ORG--NAME, which holds:
//
//   blobs/ETAG               a file's bytes
//   snapshots/COMMIT/FILE    a link to those
//   .no_exist/COMMIT/FILE    a note that the commit has no such file
//   refs/REVISION            the commit that a branch or tag last stood for

#include "troupe/lm/hub.hpp"

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>

#include "files/names.hpp"
#include "files/shards.hpp"
#include "hub/download.hpp"
#include "hub/retries.hpp"
#include "text/text_file.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

/// Whether `text` is safe as a name in the cache, which it must not be able to lead out of.
bool is_plain_name(std::string_view text) {
  const auto is_plain = [](unsigned char c) { return c > ' ' && c != '/' && c != 0x7F; };
  return !text.empty() && text.size() <= 200 && text[0] != '.' &&
         std::ranges::all_of(text, is_plain);
}

bool is_plain_path(const std::string& text) {
  const auto is_plain = [](const fs::path& part) { return is_plain_name(part.native()); };
  return !text.empty() && std::ranges::all_of(fs::path(text), is_plain);
}

bool is_repository_id(const std::string& text) {
  return is_plain_path(text) && std::ranges::all_of(text, [](unsigned char c) {
           return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
         });
}

bool is_commit(std::string_view revision) {
  return revision.size() == 40 &&
         revision.find_first_not_of("0123456789abcdef") == std::string::npos;
}

/// The companions without which a model would read or write text differently.
constexpr std::array decisive_files{"tokenizer.json", "tokenizer_config.json", chat_template_file,
                                    "generation_config.json"};

/// The Hub does not give the model to this user, or not now.
class AccessRefused : public InputError {
 public:
  using InputError::InputError;
};

class Repository {
 public:
  Repository(const Hub& hub, std::string id, std::string revision)
      : hub_(&hub), http_(hub.token), id_(std::move(id)), revision_(std::move(revision)) {
    key_ = "models--" + id_;
    if (const size_t at = key_.find('/'); at != std::string::npos) key_.replace(at, 1, "--");
    root_ = hub.cache / key_;
  }

  fs::path fetch(Hub::Part part) {
    online_ = true;
    commit_ = is_commit(revision_) ? revision_ : "";
    // The first response says which commit the revision stands for, and all files come from that
    // commit.
    obtain_model(part);
    if (commit_ != revision_ && commit_ != cached_commit()) note(reference(), commit_);
    return snapshot();
  }

  /// How many files the Hub has told of for the first time.
  int64_t answers() const { return std::ssize(answered_); }

  /// The cached snapshot; empty unless the cache has all the files that are needed.
  std::optional<fs::path> find_cached(Hub::Part part) {
    online_ = false;
    commit_ = cached_commit();
    try {
      if (is_plain_name(commit_) && obtain_model(part)) return snapshot();
    } catch (const InputError&) {
      return {};
    }
    return {};
  }

 private:
  fs::path snapshot() const { return root_ / "snapshots" / commit_; }
  fs::path reference() const { return root_ / "refs" / revision_; }
  fs::path absence(const std::string& file) const { return root_ / ".no_exist" / commit_ / file; }

  std::string cached_commit() const {
    return is_present(reference()) ? std::string(trim(read_text(reference(), 256))) : revision_;
  }

  /// Notes only spare later requests, so a cache that cannot be written does without them.
  static void note(const fs::path& path, std::string_view text) try {
    std::error_code ignored;
    fs::create_directories(path.parent_path(), ignored);
    AtomicFile file(path);
    file.write(text);
    file.commit();
  } catch (const Error&) {
    return;
  }

  /// Obtains the files of `part`. Offline, it returns false if it is unknown whether the model has
  /// a tokenizer, or a decisive file that could not be fetched.
  bool obtain_model(Hub::Part part) {
    const bool is_adapter =
        !obtain(config_file) || (part != Hub::Part::base && obtain(adapter_config_file));
    if (is_adapter) require(part == Hub::Part::base ? config_file : adapter_config_file);
    if (online_ && !is_adapter && part != Hub::Part::without_weights && hub_->before_weights) {
      hub_->before_weights(snapshot() / config_file);
    }
    // The tokenizer comes last, so that a snapshot which has it has the others too.
    for (const char* file : std::views::reverse(companion_files)) obtain(file);
    if (part == Hub::Part::all && is_adapter) {
      require(adapter_weights_file);
    } else if (part != Hub::Part::without_weights && !obtain(weights_file)) {
      if (!obtain(index_file)) refuse_weights();
      for (const auto& [shard, tensors] : read_index(snapshot() / index_file)) require(shard);
    }
    const auto is_known = [&](const std::string& name) {
      return obtain(name) || is_present(absence(name));
    };
    if (online_) return true;
    const bool has_failed_on_setting = std::ranges::count(decisive_files, wanted_) > 0;
    return (!has_failed_on_setting || is_known(wanted_)) &&
           (is_adapter || (is_known("tokenizer.json") && is_known("tokenizer_config.json")));
  }

  void require(const std::string& file) {
    if (obtain(file)) return;
    throw InputError("there is no folder {0}, and {1} has no model {0} with a {2}", id_,
                     hub_->endpoint, file == adapter_config_file ? config_file : file);
  }

  [[noreturn]] void refuse_weights() {
    if (online_ && (look_up("pytorch_model.bin") || look_up("pytorch_model.bin.index.json"))) {
      throw InputError("{} has its weights only as a pickle, which can run code, and not as {}",
                       id_, weights_file);
    }
    throw InputError("{} has no weights as {}", id_, weights_file);
  }

  /// Returns whether the snapshot has `name` now.
  bool obtain(const std::string& name) {
    const auto is_cached = [&] { return !commit_.empty() && fs::exists(snapshot() / name); };
    if (is_cached()) return true;
    if (!online_ || (!commit_.empty() && is_present(absence(name)))) return false;
    wanted_ = name;
    const std::optional<RemoteFile> file = look_up(name);
    if (!file || is_cached()) return file.has_value();

    const fs::path blob = root_ / "blobs" / file->etag;
    download(http_, *hub_, *file, blob, hub_->cache / ".locks" / key_ / (file->etag + ".lock"));
    const fs::path link = snapshot() / name;
    fs::create_directories(link.parent_path());
    std::error_code error;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
    // Another process was faster, or the file system has no links.
    if (error && !fs::exists(link)) fs::copy_file(blob, link);
    return true;
  }

  std::optional<RemoteFile> look_up(const std::string& name) {
    const auto url = [&] {
      return fmt::format("{}/{}/resolve/{}/{}", hub_->endpoint, id_,
                         http_.escape(commit_.empty() ? revision_ : commit_),
                         http_.escape(name, true));
    };
    const int status = http_.head(url(), hub_->answer_timeout);
    const std::string reason = http_.header("x-error-code").value_or("");
    answered_.insert(name);
    if (status == 404 && reason == "EntryNotFound") {
      // Other tools trust this note for good, so it is written only when the Hub itself says that
      // the file is absent.
      if (!commit_.empty()) note(absence(name), "");
      return {};
    }
    if (status == 404 && reason.empty()) {
      if (!http_.was_sent_away_from(url())) return {};
      throw TransferError("cannot fetch {}: the host that stores it answers with status 404",
                          url());
    }
    if (status != 200) refuse(status, reason);

    if (commit_.empty()) commit_ = http_.earliest_header("x-repo-commit").value_or("");
    RemoteFile file{name, url(), described("x-linked-etag", "etag")};
    if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
    std::erase(file.etag, '"');
    const std::string size = described("x-linked-size", "content-length");
    if (const int64_t bytes = std::strtoll(size.c_str(), nullptr, 10); bytes > 0) file.size = bytes;
    if (!is_plain_name(commit_) || !is_plain_name(file.etag)) {
      throw TransferError("{} does not give the commit and the ETag of {}; check HF_ENDPOINT",
                          hub_->endpoint, name);
    }
    return file;
  }

  /// For a large file, the Hub's own header is in the response that redirects to the storage host.
  /// Without that header, the last response's is used.
  std::string described(const char* by_hub, const char* by_store) const {
    return http_.earliest_header(by_hub).value_or(http_.header(by_store).value_or(""));
  }

  [[noreturn]] void refuse(int status, const std::string& reason) const {
    const char* remedy = hub_->token.empty() ? "set HF_TOKEN to an access token"
                                             : "check that the token (HF_TOKEN) gives access to it";
    if (reason == "GatedRepo") {
      throw AccessRefused("{0} is gated: accept its terms at {1}/{0}, and {2}", id_, hub_->endpoint,
                          remedy);
    }
    if (reason == "RevisionNotFound") throw InputError("{} has no revision {}", id_, revision_);
    if (status != 401 && status != 403 && status != 404) {
      throw TransferError("{} answers with status {} for {}", hub_->endpoint, status, id_);
    }
    throw AccessRefused(
        "there is no folder {}, and {} has no open model of that name; if it is private or gated, "
        "{}",
        id_, hub_->endpoint, remedy);
  }

  const Hub* hub_;
  HttpClient http_;
  std::string id_, revision_, key_;
  fs::path root_;
  std::string commit_;
  std::string wanted_;  // The file that was last asked for.
  std::set<std::string> answered_;
  bool online_ = false;
};

/// Fetches the model, with retries, unless a whole copy in the cache can stand in.
fs::path fetch_or_fall_back(const Hub& hub, Repository& repository, const std::string& model,
                            Hub::Part part) {
  const auto stand_in = [&](std::string_view cause) {
    std::optional<fs::path> cached = repository.find_cached(part);
    if (cached && hub.on_notice)
      hub.on_notice(fmt::format("using the cached copy of {}: {}", model, cause));
    return cached;
  };
  for (Retries retries(hub);;) try {
      return repository.fetch(part);
    } catch (const TransferError& error) {
      if (auto cached = stand_in(error.what())) return *cached;
      const bool may_pass = dynamic_cast<const TransientError*>(&error) != nullptr;
      if (may_pass && retries.wait_after(error, repository.answers())) continue;
      throw Error("there is no folder {}, and the Hub does not answer: {}", model, error.what());
    } catch (const DownloadFailed& error) {
      if (auto cached = stand_in(error.what())) return *cached;
      throw;
    } catch (const AccessRefused&) {
      if (auto cached = stand_in("the Hub refuses access to it")) return *cached;
      throw;
    } catch (const fs::filesystem_error& error) {
      const std::string problem = fmt::format("cannot write to the cache {}: {}",
                                              hub.cache.string(), error.code().message());
      if (auto cached = stand_in(problem)) return *cached;
      throw Error("{}; set HF_HUB_CACHE to another folder", problem);
    }
}

}  // namespace

fs::path Hub::locate(const std::string& model, Part part, Organization organization) const {
  if (model.find('\0') != std::string::npos) throw InputError("a model's name cannot hold a NUL");
  if (std::error_code error; fs::is_directory(model, error)) return model;
  const size_t at = model.find('@');
  const std::string id = model.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : model.substr(at + 1);
  const auto slashes = std::ranges::count(id, '/');
  const bool is_name = slashes == 1 || (slashes == 0 && organization == Organization::optional);
  if (is_present(model) || !is_name || !is_repository_id(id) || !is_plain_path(revision)) {
    throw InputError(
        "there is no folder {}; a model is a folder with a {}, or ORG/NAME on the Hugging Face Hub",
        model, config_file);
  }
  if (std::ranges::any_of(token, [](char c) { return c <= ' ' || c > '~'; })) {
    throw InputError("the token (HF_TOKEN) has a character that no token has");
  }

  Repository repository(*this, id, revision);
  if (offline) {
    if (auto cached = repository.find_cached(part)) return *cached;
    throw InputError("there is no folder {}, it is not whole in {}, and HF_HUB_OFFLINE is set",
                     model, cache.string());
  }
  return fetch_or_fall_back(*this, repository, model, part);
}

}  // namespace troupe::lm
