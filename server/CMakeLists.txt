find_package(Boost 1.74 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)
find_package(SQLite3 REQUIRED)
find_package(SQLiteCpp REQUIRED)
# Its CMake package would also ask for civetweb and curl, which only its other libraries use.
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)

traind_library(server_common SOURCES log.cpp strings.cpp tls.cpp
  PUBLIC traind_proto PRIVATE Boost::headers OpenSSL::Crypto spdlog::spdlog)
traind_library(store
  SOURCES store/checkpoints.cpp store/history.cpp store/job_log.cpp store/manifest.cpp store/recovery.cpp
          store/schema.cpp store/state_folder.cpp store/store.cpp
  PUBLIC traind_server_common PRIVATE SQLiteCpp PkgConfig::XXHASH)
traind_library(launcher
  SOURCES launcher/errand.cpp launcher/local_launcher.cpp launcher/process.cpp launcher/watchdog.cpp
  PUBLIC traind_server_common)
traind_library(metrics SOURCES metrics/metrics.cpp PUBLIC traind_server_common PRIVATE PkgConfig::PROMETHEUS)
traind_library(scheduler
  SOURCES scheduler/attempt.cpp scheduler/devices.cpp scheduler/queue.cpp scheduler/scheduler.cpp
  PUBLIC traind_launcher traind_metrics traind_store)
traind_library(service
  SOURCES service/errands.cpp service/job_service.cpp service/planner.cpp service/references.cpp service/token.cpp
          service/uploads.cpp
  PUBLIC traind_scheduler PRIVATE OpenSSL::Crypto)
traind_library(grpc_server SOURCES grpc/grpc_server.cpp PUBLIC traind_service)
traind_library(http_server SOURCES http/http_server.cpp PUBLIC traind_server_common
  PRIVATE Boost::headers OpenSSL::SSL)
traind_library(daemon SOURCES daemon.cpp PUBLIC traind_grpc_server traind_http_server)

add_executable(traind main.cpp)
target_link_libraries(traind PRIVATE traind_daemon CLI11::CLI11)
# CLI11 and Beast are slow to optimise, and on no hot path.
target_compile_options(traind PRIVATE -O1)
target_compile_options(traind_http_server PRIVATE -O1)
