find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)

traind_test(data SOURCES data_test.cpp LIBRARIES traind_data JPEG::JPEG PNG::PNG ZLIB::ZLIB)
