#include "tests/emulator/host_compiler.h"

#include <dlfcn.h>
#include <elf.h>
#include <fmt/format.h>
#include <link.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "base/error.h"
#include "base/file.h"
#include "embedded/abi.h"
#include "embedded/builtins.h"

namespace traind::emulator {
namespace {

// Lives in memory, and has a path by which this process and its children can open it.
File memory_file(std::string_view contents = {}) {
  const int descriptor = memfd_create("emulator", MFD_CLOEXEC);
  if (descriptor < 0) fail(ErrorCode::kInternal, "memfd_create failed: {}", std::strerror(errno));
  File file(descriptor, fmt::format("/proc/{}/fd/{}", getpid(), descriptor));
  file.write(std::as_bytes(std::span(contents)));
  return file;
}

// The libraries are named so that the compiler does not add the sanitizer's, whose one function builtins.cuh has.
std::vector<std::string> command() {
  std::vector<std::string> words{TRAIND_HOST_COMPILER,
                                 "-std=c++17",
                                 "-Og",
                                 "-pipe",
                                 "-shared",
                                 "-fPIC",
                                 "-nostdlib",
                                 "-fvisibility=hidden",
                                 "-fno-gnu-unique",
                                 "-fno-exceptions",
                                 "-fno-strict-aliasing",
                                 "-fno-math-errno",
                                 "-fsanitize=alignment",
                                 "-fno-sanitize-recover=all",
                                 "-Wl,--no-as-needed",
                                 "-lm",
                                 "-lgcc_s"};
  if (dlsym(RTLD_DEFAULT, "__asan_init") != nullptr) words.emplace_back("-fsanitize=address");
  return words;
}

bool succeeds(std::vector<std::string> words, const File& log) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, log.descriptor(), STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail(ErrorCode::kUnavailable, "cannot start {}: {}", words[0], std::strerror(error));
  int status = -1;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return status == 0;
}

class Library final : public gpu::Module {
 public:
  explicit Library(std::string binary) : binary_(std::move(binary)) {
    // The loader knows a library by its path, so the file stays open for as long as the library is loaded.
    const auto file = std::make_shared<File>(memory_file(binary_));
    void* handle = dlopen(file->path().c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail(ErrorCode::kInternal, "the emulator cannot load a module: {}", dlerror());
    handle_ = {handle, [file](void* loaded) { dlclose(loaded); }};
  }

  Function find(const std::string& name) override {
    const auto* entry = static_cast<const Entry*>(dlsym(handle_.get(), name.c_str()));
    if (entry == nullptr) fail(ErrorCode::kInternal, "the module has no kernel named {}", name);
    return &(kernels_[name] = {handle_, name, *entry, shared_arrays(name)});
  }

 private:
  template <typename Record>
  std::span<const Record> records(size_t offset, size_t count) const {
    return {reinterpret_cast<const Record*>(binary_.data() + offset), count};
  }

  // They are the static variables of functions: those in the kernel's namespace, and those in no kernel's.
  std::vector<std::span<std::byte>> shared_arrays(const std::string& kernel) const {
    constexpr size_t kSharedLimit = 48 << 10;
    link_map* map = nullptr;
    dlinfo(handle_.get(), RTLD_DI_LINKMAP, static_cast<void*>(&map));
    auto* const base = reinterpret_cast<std::byte*>(map->l_addr);  // NOLINT(performance-no-int-to-ptr)
    const Elf64_Ehdr& header = records<Elf64_Ehdr>(0, 1)[0];
    const auto sections = records<Elf64_Shdr>(header.e_shoff, header.e_shnum);
    const Elf64_Shdr& table = *std::ranges::find(sections, Elf64_Word{SHT_SYMTAB}, &Elf64_Shdr::sh_type);

    std::vector<std::span<std::byte>> arrays;
    size_t own_bytes = 0;
    for (const Elf64_Sym& symbol : records<Elf64_Sym>(table.sh_offset, table.sh_size / sizeof(Elf64_Sym))) {
      const std::string_view name = binary_.data() + sections[table.sh_link].sh_offset + symbol.st_name;
      if (!name.starts_with("_ZZ") || sections[symbol.st_shndx].sh_type != SHT_NOBITS) continue;
      const bool is_own = name.find(kernel) != std::string_view::npos;
      if (is_own) own_bytes += symbol.st_size;
      if (is_own || name.find("in_kernel_") == std::string_view::npos) {
        arrays.emplace_back(base + symbol.st_value, symbol.st_size);
      }
    }
    if (own_bytes > kSharedLimit) {
      fail(ErrorCode::kInternal, "{} has {} bytes of shared memory; the limit is {}", kernel, own_bytes, kSharedLimit);
    }
    return arrays;
  }

  std::string binary_;
  std::shared_ptr<void> handle_;
  std::map<std::string, LoadedKernel> kernels_;
};

}  // namespace

std::string HostCompiler::identity() const {
  return fmt::format("{} {} {} {}", __VERSION__, fmt::join(command(), " "), embedded::abi, embedded::builtins);
}

std::string HostCompiler::compile(const std::string& source, const gpu::DeviceInfo& /*device*/) const {
  const File input = memory_file(fmt::format("{}{}#line 1 \"unit\"\n{}", embedded::abi, embedded::builtins, source));
  const File output = memory_file();
  const File log = memory_file();
  std::vector<std::string> words = command();
  words.insert(words.end(), {"-x", "c++", input.path(), "-o", output.path()});
  if (!succeeds(std::move(words), log)) fail(ErrorCode::kInternal, "a kernel does not compile:\n{}", log.read_all());
  return output.read_all();
}

std::unique_ptr<gpu::Module> load_module(const std::string& binary) { return std::make_unique<Library>(binary); }

}  // namespace traind::emulator
