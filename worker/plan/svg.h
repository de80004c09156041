#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace traind::plot {

struct Frame {
  double x;
  double y;
  double width;
  double height;

  double right() const { return x + width; }
  double bottom() const { return y + height; }
};

// Attributes for the parts that are not data. The web page gives their classes other colours in the dark.
constexpr std::string_view kWell = R"(class="well" fill="#f0f2f5")";
constexpr std::string_view kInk = R"(class="ink" fill="#1c2330")";
constexpr std::string_view kDim = R"(class="dim" fill="#5f6979")";
constexpr std::string_view kRule = R"(class="rule" stroke="#a3abb8" fill="none")";
constexpr std::string_view kTrace = R"(class="trace" stroke="#1c2330" fill="none")";

enum class Anchor { kStart, kMiddle, kEnd };

// The elements of an SVG document, with no style sheet or script, so that any viewer and any content policy takes it.
// `attributes` and `path` are markup. Every other string stays text, whatever it holds.
class Svg {
 public:
  static constexpr double kFontSize = 12;

  void rectangle(const Frame& box, std::string_view attributes, std::string_view tooltip = "");
  void path(std::string_view path, std::string_view attributes);
  void text(double x, double y, std::string_view text, std::string_view attributes, Anchor anchor = Anchor::kStart,
            double size = kFontSize);
  // Centred, in a colour for light fills. Writes nothing if it would not fit.
  void label(const Frame& box, std::string_view text);
  void open_group(std::string_view attributes);
  void close_group();

  std::string document(double width, double height, std::string_view title) const;

 private:
  std::string elements_;
};

std::string fill(std::string_view colour);

// No less than the width of the text in the usual sans-serif fonts, but for odd runs of wide letters.
double text_width(std::string_view text, double size = Svg::kFontSize);

// Round numbers of bytes from 0 to `most`, for an axis.
std::vector<int64_t> byte_ticks(int64_t most);

}  // namespace traind::plot
