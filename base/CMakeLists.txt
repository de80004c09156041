traind_library(base
  SOURCES address.cpp bucket_uri.cpp cache_counts.cpp cache_entries.cpp cache_hold.cpp cache_ledger.cpp hold_file.cpp
          cgroup.cpp channel_files.cpp cores.cpp data_cache.cpp device_name.cpp environment.cpp file.cpp host.cpp mask_names.cpp
          path_pattern.cpp scratch_folder.cpp text.cpp utf8.cpp wide_folders.cpp
  PUBLIC fmt::fmt)
target_compile_definitions(traind_base PUBLIC TRAIND_VERSION="${PROJECT_VERSION}")

# Apart from the rest, so that trainctl does not load libcurl.
find_package(CURL REQUIRED)
traind_library(http_client
  SOURCES http/certificates.cpp http/retry.cpp
  PUBLIC traind_base CURL::libcurl)

find_package(OpenSSL REQUIRED COMPONENTS Crypto)
traind_library(listing SOURCES sha256.cpp upload_listing.cpp PUBLIC traind_base PRIVATE OpenSSL::Crypto)
