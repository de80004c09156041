#pragma once

#include <optional>
#include <string_view>

namespace traind {

// The Content-Security-Policy of the page: it runs and reaches nothing but the daemon's own files and routes.
// Thumbnails come inside a reply, as data URLs.
inline constexpr std::string_view kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

struct PageFile {
  std::string_view content_type;
  std::string_view body;
};

// The file of the web page at a URL's path, such as "/" or "/web/app.js". None of them holds anything about a job.
std::optional<PageFile> find_page_file(std::string_view path);

}  // namespace traind
