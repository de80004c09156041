find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(PICTURES REQUIRED IMPORTED_TARGET libexif libhwy libtiff-4 libwebpdemux stb)

traind_library(data
  SOURCES augment.cpp bmp_gif.cpp copies.cpp dataset.cpp fingerprints.cpp folder_layout.cpp idx.cpp image_folder.cpp
          jpeg.cpp label_values.cpp loader.cpp mixing.cpp npy.cpp npy_array.cpp npy_targets.cpp photo_set.cpp
          photo_survey.cpp picture.cpp png.cpp rand_augment.cpp renderer.cpp resample.cpp roots.cpp row_converter.cpp
          split.cpp synthetic.cpp tiff.cpp transform.cpp webp.cpp
  PUBLIC traind_tensor Threads::Threads
  PRIVATE JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::PICTURES PkgConfig::XXHASH)
set_source_files_properties(augment.cpp mixing.cpp npy_array.cpp rand_augment.cpp resample.cpp row_converter.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
# A pixel fills only 128 bits, so wider or sizeless vectors would only lengthen the build.
set_source_files_properties(resample.cpp PROPERTIES COMPILE_DEFINITIONS
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
