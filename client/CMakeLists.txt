traind_library(client SOURCES client.cpp private_daemon.cpp state_directory.cpp tls.cpp PUBLIC traind_proto)

pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(ARCHIVE REQUIRED IMPORTED_TARGET libarchive)
find_package(ZLIB REQUIRED)
find_package(yaml-cpp REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)
file(GLOB commands CONFIGURE_DEPENDS trainctl/*.cpp trainctl/upload/*.cpp)
list(FILTER commands EXCLUDE REGEX "/main\\.cpp$")
traind_library(trainctl SOURCES ${commands} PUBLIC traind_client traind_listing
  PRIVATE traind_schema PkgConfig::UTF8PROC PkgConfig::ARCHIVE ZLIB::ZLIB yaml-cpp ${CSV_LIBRARY} Threads::Threads)

add_executable(trainctl trainctl/main.cpp)
target_link_libraries(trainctl PRIVATE traind_trainctl CLI11::CLI11)
# CLI11 is slow to optimise, and a command spends its time waiting.
target_compile_options(trainctl PRIVATE -O1)
target_compile_options(traind_trainctl PRIVATE -O1)
