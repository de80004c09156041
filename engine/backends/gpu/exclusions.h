#pragma once

#include <thread>

#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/disk_cache.h"

namespace traind::gpu {

// The libraries' kernels that have misbehaved on one model of GPU with one set of versions, kept on disk.
class Exclusions {
 public:
  Exclusions(const std::filesystem::path& cache_folder, std::string identity)
      : cache_(cache_folder, "exclusions"), identity_(std::move(identity)) {}

  // `scope` is what the kernel may no longer run: a launch's signature, or an op's name for all of its launches.
  std::optional<std::string> find(std::string_view scope, std::string_view kernel) const;
  // Returns whether the exclusion was stored, so that later processes will find it.
  bool add(std::string_view scope, std::string_view kernel, std::string_view reason) const;

  // A watchdog. While it exists, a crash of the process excludes the kernel. After a crash, or after library_timeout(),
  // another thread calls `on_fault`, which must end the process. A process may have only one Watch at a time.
  class Watch {
   public:
    Watch(const Exclusions& exclusions, std::string_view scope, std::string_view kernel, Report on_fault);
    ~Watch();

   private:
    std::optional<DiskCache::Draft> if_it_crashes_;
    std::jthread watcher_;
  };

 private:
  std::string key(std::string_view scope, std::string_view kernel) const;

  DiskCache cache_;
  std::string identity_;
};

}  // namespace traind::gpu
