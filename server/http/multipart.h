#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace traind {

bool is_multipart(std::string_view content_type);

// Reads a multipart/form-data body as it arrives, and holds only a piece at a time. It refuses one that is malformed.
class MultipartReader {
 public:
  // Gives the body's next bytes, and none at its end.
  using Input = std::function<std::string_view()>;

  struct Part {
    std::string name;
    std::optional<std::string> filename;
  };

  MultipartReader(std::string_view content_type, Input input);

  // Passes over what is left of the present part. Nothing after the last.
  std::optional<Part> next_part();
  // The present part's next bytes, and none at its end.
  std::string read();

 private:
  void fill();
  std::string take_line();

  Input input_;
  std::string delimiter_;
  std::string pending_ = "\r\n";  // So that the first delimiter looks like the others.
};

}  // namespace traind
