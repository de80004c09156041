#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace traind {

// Each webhook's URL, by its name. A URL is a secret, and must appear in no message.
using WebhookUrls = std::map<std::string, std::string>;

// Reads the NAME=URL of each --webhook, and of each line of --webhook-file.
WebhookUrls read_webhooks(const std::vector<std::string>& flags, const std::optional<std::filesystem::path>& file);

// For a message that may quote a mistyped flag.
std::string without_urls(std::string message);

}  // namespace traind
