find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(ENCODERS REQUIRED IMPORTED_TARGET libtiff-4 libwebp stb)

traind_test(data
  SOURCES augment_test.cpp data_test.cpp decoding_test.cpp drawing_test.cpp folders_test.cpp folds_test.cpp
          photo_cache_test.cpp photo_kernels_test.cpp photos_test.cpp split_test.cpp table_test.cpp
  LIBRARIES traind_data JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::ENCODERS PkgConfig::HIGHWAY)
traind_test(box_samples SOURCES box_samples_test.cpp LIBRARIES traind_data JPEG::JPEG PNG::PNG ZLIB::ZLIB)
traind_test(box_formats SOURCES box_layouts_test.cpp box_reading_test.cpp
  LIBRARIES traind_data JPEG::JPEG PNG::PNG ZLIB::ZLIB)
traind_test(bucket SOURCES bucket_test.cpp LIBRARIES traind_data)
traind_test(read_ahead SOURCES read_ahead_test.cpp LIBRARIES traind_data)
traind_test(cache SOURCES cache_test.cpp LIBRARIES traind_data)
