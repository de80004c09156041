#include "client/trainctl/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"

namespace traind::trainctl {

namespace fs = std::filesystem;

OutputFile::OutputFile(const fs::path& path) {
  if (fs::exists(path) ? !fs::is_regular_file(path) : !path.has_filename()) {
    refuse("cannot write {}: it is not a regular file; name one, such as model.safetensors", path.string());
  }
  path_ = fs::weakly_canonical(fs::absolute(path));
  const fs::path folder = path_.parent_path();
  if (!fs::is_directory(folder)) refuse("cannot write {}: there is no folder {}", path.string(), folder.string());
  static int count = 0;  // A table of masks is open while the masks are written beside it.
  partial_ = File::open(folder / fmt::format(".trainctl-{}-{}.partial", ::getpid(), ++count),
                        O_WRONLY | O_CREAT | O_EXCL, 0666);
}

OutputFile::~OutputFile() {
  std::error_code ignored;
  fs::remove(partial_.path(), ignored);
}

void OutputFile::write(std::string_view bytes) { partial_.write(std::as_bytes(std::span(bytes))); }

int64_t OutputFile::commit() {
  partial_.sync();
  fs::rename(partial_.path(), path_);
  return partial_.size();
}

}  // namespace traind::trainctl
