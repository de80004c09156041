#include "server/webhooks/message.h"

#include <fmt/format.h>
#include <google/protobuf/struct.pb.h>

#include "base/utf8.h"
#include "proto/job_state.h"
#include "proto/json.h"
#include "proto/scores.h"

namespace traind {
namespace {

constexpr size_t kMostReasonBytes = 400;
constexpr std::string_view kZeroWidthSpace = "\xE2\x80\x8B";

// Slack reads <...> as a mention or a link. It and its kin also find @names, URLs and domains in plain text, so these
// are broken by a space that does not show.
std::string as_plain_text(std::string_view text) {
  std::string plain;
  for (size_t index = 0; index < text.size(); ++index) {
    const unsigned char letter = text[index];
    const unsigned char next = index + 1 < text.size() ? text[index + 1] : ' ';
    switch (letter) {
      case '&': plain += "&amp;"; break;
      case '<': plain += "&lt;"; break;
      case '>': plain += "&gt;"; break;
      default: plain += std::iscntrl(letter) ? ' ' : static_cast<char>(letter);
    }
    const bool may_bind = letter == '@' || letter == '#' || letter == ':' || letter == ']';
    if ((may_bind && next != ' ') || (letter == '.' && (std::isalpha(next) || next >= 0x80))) plain += kZeroWidthSpace;
  }
  return plain;
}

std::string summary_of(const v1::Job& job) {
  std::string text = "Job " + job.id();
  if (!job.spec().name().empty()) text += fmt::format(" ({})", job.spec().name());
  text += fmt::format(" of {} {}{} at step {} of {}", job.owner(), job.state() == v1::JOB_STATE_CANCELLED ? "was " : "",
                      state_name(job.state()), job.step(), job.total_steps());
  const std::string& metric = job.spec().validation().metric();
  if (const auto best = metric_of(job.best_validation(), metric); best && job.has_best_validation()) {
    text += fmt::format(", with a best {} of {:.4g}", metric, *best);
  }
  if (job.reason().empty() || job.state() == v1::JOB_STATE_CANCELLED) return text;
  return fmt::format("{}: {}{}", text, valid_utf8(job.reason().substr(0, kMostReasonBytes)),
                     job.reason().size() > kMostReasonBytes ? "..." : "");
}

std::string json_string(const std::string& text) {
  google::protobuf::Value value;
  value.set_string_value(text);
  return to_json(value);
}

}  // namespace

std::string message_body(const Delivery& delivery) {
  return fmt::format(R"({{"text":{},"mrkdwn":false,"delivery_id":{},{})",
                     json_string(as_plain_text(summary_of(delivery.job))), json_string(delivery.id),
                     to_json(delivery.job).substr(1));
}

}  // namespace traind
