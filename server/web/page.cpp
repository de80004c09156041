#include "server/web/page.h"

#include <map>

#include "embedded/account.h"
#include "embedded/api.h"
#include "embedded/app.h"
#include "embedded/charts.h"
#include "embedded/classes.h"
#include "embedded/compare.h"
#include "embedded/dom.h"
#include "embedded/dygraph.h"
#include "embedded/evaluation.h"
#include "embedded/filter.h"
#include "embedded/format.h"
#include "embedded/icon.h"
#include "embedded/index.h"
#include "embedded/job.h"
#include "embedded/log.h"
#include "embedded/overview.h"
#include "embedded/plot.h"
#include "embedded/predict.h"
#include "embedded/ranking.h"
#include "embedded/report.h"
#include "embedded/style.h"

namespace traind {

std::optional<PageFile> find_page_file(std::string_view path) {
  constexpr std::string_view kScript = "text/javascript; charset=utf-8";
  static const std::map<std::string_view, PageFile> files{
      {"/", {"text/html; charset=utf-8", embedded::index}},
      {"/web/icon.svg", {"image/svg+xml", embedded::icon}},
      {"/web/style.css", {"text/css; charset=utf-8", embedded::style}},
      {"/web/report.css", {"text/css; charset=utf-8", embedded::report}},
      {"/web/account.js", {kScript, embedded::account}},
      {"/web/api.js", {kScript, embedded::api}},
      {"/web/app.js", {kScript, embedded::app}},
      {"/web/charts.js", {kScript, embedded::charts}},
      {"/web/classes.js", {kScript, embedded::classes}},
      {"/web/compare.js", {kScript, embedded::compare}},
      {"/web/dom.js", {kScript, embedded::dom}},
      {"/web/dygraph.js", {kScript, embedded::dygraph}},
      {"/web/evaluation.js", {kScript, embedded::evaluation}},
      {"/web/filter.js", {kScript, embedded::filter}},
      {"/web/format.js", {kScript, embedded::format}},
      {"/web/job.js", {kScript, embedded::job}},
      {"/web/log.js", {kScript, embedded::log}},
      {"/web/overview.js", {kScript, embedded::overview}},
      {"/web/plot.js", {kScript, embedded::plot}},
      {"/web/predict.js", {kScript, embedded::predict}},
      {"/web/ranking.js", {kScript, embedded::ranking}},
  };
  const auto found = files.find(path);
  return found == files.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace traind
