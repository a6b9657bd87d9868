#include "hub/http.hpp"

#include <algorithm>
#include <cstdlib>
#include <exception>

#include <curl/curl.h>

namespace troupe::lm {
namespace {

constexpr long most_redirects = 10;

int status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

std::optional<std::string> header_of(CURL* curl, const char* name, int request) {
  curl_header* found = nullptr;
  if (curl_easy_header(curl, name, 0, CURLH_HEADER, request, &found) != CURLHE_OK) return {};
  return found->value;
}

/// The scheme, host and port.
std::string_view origin_of(std::string_view url) {
  return url.substr(0, url.find('/', url.find("//") + 2));
}

/// From Retry-After, or from the Hub's RateLimit, which is like `"resolvers";r=0;t=55`.
std::chrono::seconds wait_asked_by(CURL* curl) {
  curl_off_t seconds = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
  const std::string limit = header_of(curl, "ratelimit", -1).value_or("");
  if (const size_t at = limit.find("t=");
      seconds <= 0 && at != std::string::npos && status_of(curl) == 429) {
    seconds = std::strtoll(&limit[at + 2], nullptr, 10);
  }
  return std::chrono::seconds(std::max<curl_off_t>(seconds, 0));
}

struct Reception {
  CURL* curl;
  const HttpClient::Sink* sink;
  int64_t first;
  int64_t received = 0;
  std::exception_ptr failure;  // An exception must not unwind through libcurl.
};

size_t receive(char* bytes, size_t /*one*/, size_t count, void* state) {
  auto& reception = *static_cast<Reception*>(state);
  const int status = status_of(reception.curl);
  if (status != 200 && status != 206) return count;
  try {
    (*reception.sink)((status == 206 ? reception.first : 0) + reception.received, {bytes, count});
  } catch (...) {
    reception.failure = std::current_exception();
    return 0;
  }
  reception.received += static_cast<int64_t>(count);
  return count;
}

}  // namespace

HttpClient::HttpClient(const std::string& token) : curl_(curl_easy_init(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  if (curl == nullptr) throw Error("cannot start libcurl");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "troupe");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, most_redirects);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
  for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    const char* bundle = std::getenv(variable);
    if (bundle != nullptr && *bundle != '\0') curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  }
  if (token.empty()) return;
  curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token.c_str());
}

int HttpClient::head(const std::string& url, std::chrono::seconds timeout) {
  curl_easy_setopt(curl_.get(), CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl_.get(), CURLOPT_RANGE, nullptr);
  return perform(url, timeout);
}

int HttpClient::get(const std::string& url, int64_t first, std::chrono::seconds stall_timeout,
                    const Sink& sink) {
  Reception reception{curl_.get(), &sink, first};
  const std::string range = fmt::format("{}-", first);
  curl_easy_setopt(curl_.get(), CURLOPT_HTTPGET, 1L);
  curl_easy_setopt(curl_.get(), CURLOPT_RANGE, first > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(curl_.get(), CURLOPT_WRITEDATA, &reception);
  try {
    return perform(url, stall_timeout);
  } catch (const TransferError&) {
    if (reception.failure) std::rethrow_exception(reception.failure);
    throw;
  }
}

int HttpClient::perform(const std::string& url, std::chrono::seconds timeout) {
  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, long{timeout.count()});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, long{timeout.count()});
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK) {
    const std::string message = fmt::format("cannot fetch {}: {}", url, curl_easy_strerror(code));
    constexpr std::array passing{CURLE_OPERATION_TIMEDOUT, CURLE_PARTIAL_FILE, CURLE_GOT_NOTHING,
                                 CURLE_SEND_ERROR,         CURLE_RECV_ERROR,   CURLE_HTTP2,
                                 CURLE_HTTP2_STREAM};
    curl_off_t connected_after = 0;
    curl_easy_getinfo(curl, CURLINFO_PRETRANSFER_TIME_T, &connected_after);
    if (connected_after > 0 && std::ranges::count(passing, code) > 0)
      throw TransientError(message, {});
    throw TransferError("{}", message);
  }
  const int status = status_of(curl);
  if (status == 408 || status == 429 || status >= 500) {
    throw TransientError(
        fmt::format("cannot fetch {}: the server answers with status {}", url, status),
        wait_asked_by(curl));
  }
  return status;
}

std::optional<std::string> HttpClient::header(const char* name) const {
  return header_of(curl_.get(), name, -1);
}

std::optional<std::string> HttpClient::earliest_header(const char* name) const {
  for (int request = 0; request <= most_redirects; ++request) {
    if (auto value = header_of(curl_.get(), name, request)) return value;
  }
  return {};
}

bool HttpClient::was_sent_away_from(std::string_view url) const {
  long redirects = 0;
  char* last = nullptr;
  curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_COUNT, &redirects);
  curl_easy_getinfo(curl_.get(), CURLINFO_EFFECTIVE_URL, &last);
  return redirects > 0 && last != nullptr && origin_of(last) != origin_of(url);
}

std::string HttpClient::escape(const std::string& text, bool keeps_slashes) const {
  if (const size_t slash = text.find('/'); keeps_slashes && slash != std::string::npos) {
    return escape(text.substr(0, slash)) + "/" + escape(text.substr(slash + 1), true);
  }
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(curl_.get(), text.data(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

}  // namespace troupe::lm
