find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(EXIF REQUIRED IMPORTED_TARGET libexif)

traind_library(data
  SOURCES augment.cpp dataset.cpp idx.cpp image_folder.cpp jpeg.cpp loader.cpp mixing.cpp npy.cpp npy_array.cpp
          picture.cpp png.cpp renderer.cpp roots.cpp synthetic.cpp transform.cpp
  PUBLIC traind_tensor Threads::Threads
  PRIVATE JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::EXIF)
set_source_files_properties(augment.cpp mixing.cpp npy_array.cpp renderer.cpp PROPERTIES COMPILE_OPTIONS -O3)
