#include "server/webhooks/urls.h"

#include <curl/curl.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <sstream>

#include "base/error.h"

namespace traind {
namespace {

constexpr size_t kMostWebhooks = 256;
constexpr size_t kMostNameBytes = 64;
constexpr int64_t kMostFileBytes = 1 << 20;
constexpr std::string_view kSpaces = " \t\r\n";

std::string_view stripped(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

std::string_view unquoted(std::string_view text) {
  const bool is_quoted = text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return is_quoted ? text.substr(1, text.size() - 2) : text;
}

bool is_webhook_name(std::string_view name) {
  const auto is_allowed = [](unsigned char letter) { return std::isalnum(letter) || letter == '-' || letter == '_'; };
  return !name.empty() && name.size() <= kMostNameBytes && std::ranges::all_of(name, is_allowed);
}

void check_url(const std::string& name, const std::string& url) {
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    refuse("the URL of {} must start with https:// or http://", name);
  }
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  const CURLUcode result = url.find('\0') == std::string::npos
                               ? curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0)
                               : CURLUE_MALFORMED_INPUT;
  if (result != CURLUE_OK) refuse("the URL of {} is not valid: {}", name, curl_url_strerror(result));
}

// What is not a valid name is not shown either, as it may be the start of a URL.
void add_webhook(WebhookUrls& urls, std::string_view definition) {
  const size_t sign = definition.find('=');
  const std::string name(stripped(definition.substr(0, sign)));
  if (sign == std::string_view::npos || !is_webhook_name(name)) {
    refuse("write NAME=URL, where the name has up to {} letters, digits, - and _", kMostNameBytes);
  }
  const std::string url(unquoted(stripped(definition.substr(sign + 1))));
  check_url(name, url);
  if (!urls.emplace(name, url).second) refuse("there are two webhooks called {}", name);
  if (urls.size() > kMostWebhooks) refuse("there are more than {} webhooks, which is the limit", kMostWebhooks);
}

void add_lines(WebhookUrls& urls, const std::filesystem::path& path) {
  if (path.string().find("://") != std::string::npos) refuse("give a file's path; a URL goes with --webhook");
  std::ifstream file(path);  // It may be a pipe, which has no size.
  std::string text(kMostFileBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (file.gcount() > kMostFileBytes) refuse("{} is too long for a list of webhooks", path.string());
  if (!file.eof()) refuse("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  text.resize(file.gcount());
  if (text.find('\0') != std::string::npos) refuse("{} is not UTF-8 text; was it saved as UTF-16?", path.string());
  if (constexpr std::string_view kMark = "\xEF\xBB\xBF"; text.starts_with(kMark)) text.erase(0, kMark.size());
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const std::string_view definition = stripped(std::string_view(line).substr(0, line.find(" #")));
    if (definition.empty() || definition.starts_with('#')) continue;
    about(fmt::format("line {} of {}", number, path.string()), [&] { add_webhook(urls, definition); });
  }
}

}  // namespace

WebhookUrls read_webhooks(const std::vector<std::string>& flags, const std::optional<std::filesystem::path>& file) {
  WebhookUrls urls;
  for (const std::string& flag : flags) about("--webhook", [&] { add_webhook(urls, flag); });
  if (file) about("--webhook-file", [&] { add_lines(urls, *file); });
  return urls;
}

std::string without_urls(std::string message) {
  for (const std::string_view scheme : {"https://", "http://"}) {
    for (size_t start = message.find(scheme); start != std::string::npos; start = message.find(scheme, start)) {
      start += scheme.size();
      message.replace(start, message.find_first_of(kSpaces, start) - start, "...");
    }
  }
  return message;
}

}  // namespace traind
