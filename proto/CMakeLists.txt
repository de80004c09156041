pkg_check_modules(PROTOBUF REQUIRED IMPORTED_TARGET GLOBAL protobuf)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET GLOBAL grpc++)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

set(services traind/v1/job_service traind/internal/worker)
foreach(name traind/v1/job_spec traind/v1/job traind/internal/manifest ${services})
  list(APPEND protos ${name}.proto)
  list(APPEND outputs ${generated}/${name}.pb.cc ${generated}/${name}.pb.h)
endforeach()
foreach(name ${services})
  list(APPEND outputs ${generated}/${name}.grpc.pb.cc ${generated}/${name}.grpc.pb.h)
endforeach()

add_custom_command(
  OUTPUT ${outputs}
  COMMAND ${PROTOC} -I. --cpp_out=${generated} --grpc_out=${generated} --plugin=protoc-gen-grpc=${GRPC_PLUGIN} ${protos}
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

traind_library(messages SOURCES ${outputs} PUBLIC PkgConfig::GRPC PkgConfig::PROTOBUF)
target_include_directories(traind_messages SYSTEM PUBLIC ${generated})
target_compile_options(traind_messages PRIVATE -O1 -w)

traind_library(proto SOURCES job_file.cpp json.cpp status.cpp PUBLIC traind_base traind_messages
               PRIVATE nlohmann_json::nlohmann_json)
