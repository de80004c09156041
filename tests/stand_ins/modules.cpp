// Compiled kernels, for both vendors. They run on the emulator.

#include <elf.h>

#include <cstring>

#include "tests/stand_ins/runtime.h"

namespace traind::stand_ins::TRAIND_VENDOR {
namespace {

// The tuner is to find these kernels slower than the libraries', as it would on a GPU.
constexpr double kSecondsPerThread = 1e-6;

struct Arguments {
  std::vector<void*> pointers;
  std::vector<uint64_t> sizes;
};

struct Kernel {
  std::weak_ptr<gpu::Module> module;
  emulator::LoadedKernel loaded;
  std::shared_ptr<Arguments> last_captured = std::make_shared<Arguments>();
};

Handles<gpu::Module> modules("module");
Handles<Kernel> kernels("kernel");

// The vendors are not told an image's size. Its table of sections comes last.
std::string whole_image(const void* image) {
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  require(std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0, "the image is not compiled code");
  return {static_cast<const char*>(image), header.e_shoff + size_t{header.e_shnum} * header.e_shentsize};
}

}  // namespace

void load_module(void** handle, const void* image) {
  current(kVendor).forbid_in_capture();
  const std::string binary = whole_image(image);
  require(binary.find(fmt::format("compiled for {}.", architecture_of(kVendor))) != std::string::npos,
          "the image has no code for {}", architecture_of(kVendor));
  modules.add(handle, emulator::load_module(binary));
}

void unload_module(void* handle) { modules.release(handle); }

void find_kernel(void** handle, void* module, const char* name) {
  const std::shared_ptr<gpu::Module> owner = modules.find(module);
  kernels.add(handle,
              std::make_shared<Kernel>(Kernel{owner, *static_cast<emulator::LoadedKernel*>(owner->find(name))}));
}

void expect_kernel(const void* handle) { require(!kernels.find(handle)->module.expired(), "its module was unloaded"); }

void launch_kernel(const void* handle, const dim3& blocks, const dim3& threads, void** parameters, size_t shared_bytes,
                   RUNTIME(Stream_t) stream_handle) {
  expect_kernel(handle);
  const auto kernel = kernels.find(handle);
  const auto stream = streams().find(stream_handle);
  require(threads.y == 1 && threads.z == 1 && shared_bytes == 0,
          "only rows of threads with static shared memory are modelled");
  const gpu::Grid grid{{blocks.x, blocks.y, blocks.z}, threads.x};
  emulator::check_launch(kernel->loaded, grid, lanes_of(kVendor));

  // The parameters' values are copied now, and the caller's may go.
  const emulator::Entry& entry = kernel->loaded.entry;
  const double seconds = kSecondsPerThread * entry.pace * threads.x * blocks.x * blocks.y * blocks.z;
  Work work{.name = kernel->loaded.name, .seconds = time_setting(entry.pace < 1 ? "matrix_us" : "plain_us", seconds)};
  std::vector<void*> pointers(entry.pointer_count);
  for (int index = 0; index < entry.pointer_count; ++index) {
    pointers[index] = *static_cast<void**>(parameters[index]);
    if (pointers[index] != nullptr) work.accesses.push_back({pointers[index], 1, !entry.is_read_only[index]});
  }
  std::vector<uint64_t> sizes((entry.struct_bytes + 7) / 8);
  if (!sizes.empty()) std::memcpy(sizes.data(), parameters[entry.pointer_count], entry.struct_bytes);

  const bool is_shared = stream->context.is_capturing() && setting("shared", 0) != 0;
  const auto kept = is_shared ? kernel->last_captured : std::make_shared<Arguments>();
  *kept = {std::move(pointers), std::move(sizes)};

  work.run = [&context = stream->context, kernel, grid, kept] {
    require(!kernel->module.expired(), "its module was unloaded before it ran");
    std::vector<void*> arguments = kept->pointers;
    arguments.push_back(kept->sizes.data());
    context.multiprocessor().run(kernel->loaded, grid, arguments.data());
  };
  stream->context.launch(*stream, std::move(work));
}

}  // namespace traind::stand_ins::TRAIND_VENDOR
