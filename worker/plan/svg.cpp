#include "worker/plan/svg.h"

#include <fmt/format.h>

#include <array>
#include <bit>

#include "base/utf8.h"

namespace traind::plot {
namespace {

// Names come from users' models, and the plot must fit into one message.
constexpr size_t kMaxTextBytes = 160;

std::string escaped(std::string_view text) {
  std::string result;
  for (const char byte : valid_utf8(std::string(text.substr(0, kMaxTextBytes)))) {
    if (byte == '&') {
      result += "&amp;";
    } else if (byte == '<') {
      result += "&lt;";
    } else if (byte == '>') {
      result += "&gt;";
    } else {  // XML has no way to write control codes.
      result += static_cast<unsigned char>(byte) < ' ' && byte != '\n' ? ' ' : byte;
    }
  }
  return result;
}

}  // namespace

void Svg::rectangle(const Frame& box, std::string_view attributes, std::string_view tooltip) {
  elements_ += fmt::format(R"(<rect x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" {})", box.x, box.y, box.width,
                           box.height, attributes);
  elements_ += tooltip.empty() ? "/>\n" : fmt::format("><title>{}</title></rect>\n", escaped(tooltip));
}

void Svg::path(std::string_view path, std::string_view attributes) {
  elements_ += fmt::format("<path d=\"{}\" {} pointer-events=\"none\"/>\n", path, attributes);
}

void Svg::text(double x, double y, std::string_view text, std::string_view attributes, Anchor anchor, double size) {
  constexpr std::array kAnchors{"start", "middle", "end"};
  elements_ += fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" font-size=\"{}\" text-anchor=\"{}\" {}>{}</text>\n", x, y,
                           size, kAnchors[static_cast<size_t>(anchor)], attributes, escaped(text));
}

void Svg::label(const Frame& box, std::string_view text) {
  constexpr double kSize = 10;
  if (box.height < kSize || box.width < text_width(text, kSize) + 2) return;
  this->text(box.x + box.width / 2, box.y + box.height / 2 + kSize * 0.35, text,
             R"(fill="#141922" pointer-events="none")", Anchor::kMiddle, kSize);
}

void Svg::open_group(std::string_view attributes) { elements_ += fmt::format("<g {}>\n", attributes); }

void Svg::close_group() { elements_ += "</g>\n"; }

std::string Svg::document(double width, double height, std::string_view title) const {
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} {1}\" role=\"img\" "
      "font-family=\"system-ui, sans-serif\">\n<desc>{2}</desc>\n"
      "<rect width=\"{0}\" height=\"{1}\" class=\"paper\" fill=\"#fff\"/>\n{3}</svg>\n",
      width, height, escaped(title), elements_);
}

std::string fill(std::string_view colour) { return fmt::format("fill=\"{}\"", colour); }

double text_width(std::string_view text, double size) { return 0.58 * size * text.size(); }

std::vector<int64_t> byte_ticks(int64_t most) {
  const int64_t step = std::bit_ceil(static_cast<uint64_t>(most / 7));
  std::vector<int64_t> ticks;
  for (int64_t tick = 0; tick <= most; tick += step) ticks.push_back(tick);
  return ticks;
}

}  // namespace traind::plot
