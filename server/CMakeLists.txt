find_package(Boost 1.74 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
pkg_check_modules(URIPARSER REQUIRED IMPORTED_TARGET liburiparser)
find_package(SQLite3 REQUIRED)
find_package(SQLiteCpp REQUIRED)
# Its CMake package would also ask for civetweb and curl, which only its other libraries use.
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)

# server_part(FOLDER [PUBLIC ...] [PRIVATE ...]) defines traind_FOLDER from all of the folder's sources.
function(server_part folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  traind_library(${folder} SOURCES ${sources} ${ARGN})
endfunction()

traind_library(server_common SOURCES listener.cpp log.cpp strings.cpp tls.cpp
  PUBLIC traind_proto PRIVATE Boost::headers OpenSSL::Crypto spdlog::spdlog)
server_part(store PUBLIC traind_listing traind_server_common PRIVATE SQLiteCpp PkgConfig::XXHASH)
server_part(launcher PUBLIC traind_server_common)
server_part(metrics PUBLIC traind_server_common PRIVATE PkgConfig::PROMETHEUS)
server_part(scheduler PUBLIC traind_launcher traind_metrics traind_store)
server_part(webhooks PUBLIC traind_metrics traind_store PRIVATE traind_http_client)
server_part(uploads PUBLIC traind_store)
server_part(service PUBLIC traind_scheduler traind_uploads PRIVATE traind_web OpenSSL::Crypto)
server_part(grpc PUBLIC traind_service PRIVATE ${GRPC_REFLECTION})
server_part(http PUBLIC traind_server_common PRIVATE Boost::headers OpenSSL::SSL PkgConfig::URIPARSER)
server_part(rest PUBLIC traind_http traind_service PRIVATE traind_schema traind_web)
traind_library(daemon SOURCES daemon.cpp PUBLIC traind_grpc traind_rest traind_webhooks)

# A folder with a list of its own is a part too.
file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
  target_link_libraries(traind_daemon PUBLIC traind_${folder})
endforeach()

add_executable(traind main.cpp)
target_link_libraries(traind PRIVATE traind_daemon CLI11::CLI11)
set_source_files_properties(listener.cpp PROPERTIES COMPILE_OPTIONS -O1)
# CLI11, Asio, Beast and nlohmann/json are slow to optimise, and on no hot path.
foreach(target traind traind_http traind_rest)
  target_compile_options(${target} PRIVATE -O1)
endforeach()
