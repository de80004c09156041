find_package(JPEG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS SSL)
find_package(PNG REQUIRED)
find_package(Protobuf REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(IMAGES REQUIRED IMPORTED_TARGET libexif libhwy libtiff-4 libwebpdemux stb)
pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET libisal)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
find_package(pugixml REQUIRED)
find_package(yaml-cpp REQUIRED)
find_path(RAPIDJSON_INCLUDE rapidjson/reader.h REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)
# nifti_clib's own CMake files name programs that Debian does not ship with it.
find_library(NIFTI_LIBRARY nifti2 REQUIRED)
find_path(NIFTI_INCLUDE nifti2_io.h PATH_SUFFIXES nifti REQUIRED)
find_library(TEEM_LIBRARY teem REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp boxes/*.cpp buckets/*.cpp masks/*.cpp shards/*.cpp volumes/*.cpp)
traind_library(data
  SOURCES ${sources}
  PUBLIC traind_tensor Threads::Threads
  PRIVATE JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::IMAGES PkgConfig::ISAL PkgConfig::XXHASH ${NIFTI_LIBRARY}
          ${TEEM_LIBRARY} ${CSV_LIBRARY} PkgConfig::UTF8PROC nlohmann_json::nlohmann_json pugixml::pugixml yaml-cpp
          protobuf::libprotobuf traind_http_client OpenSSL::SSL)
target_include_directories(traind_data SYSTEM PRIVATE ${NIFTI_INCLUDE} ${RAPIDJSON_INCLUDE})

# A path has the first format that recognises it.
traind_records(traind_data format FormatDef formats
  idx
  npy
  boxes
  masks
  volumes
  table
  numbers
  shards
  image_folder
  synthetic)

set_source_files_properties(augment.cpp jpeg_kernels.cpp mixing.cpp npy_array.cpp rand_augment.cpp resample.cpp
  row_converter.cpp boxes/coco.cpp masks/census.cpp masks/image_volume.cpp masks/mask_rows.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(volumes/resampler.cpp volumes/scan_file.cpp volumes/volume_file.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno")
set_source_files_properties(volumes/patch_filters.cpp volumes/prepared_case.cpp volumes/warp_sampler.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math")
# These work on one or two blocks of 128 bits, so wider or sizeless vectors would only lengthen the build.
set_source_files_properties(jpeg_kernels.cpp resample.cpp PROPERTIES COMPILE_DEFINITIONS
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
