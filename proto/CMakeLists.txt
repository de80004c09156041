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

traind_library(proto SOURCES evaluation.cpp field_rules.cpp grid.cpp job_file.cpp json.cpp scores.cpp spec_fields.cpp
                             status.cpp stored_spec.cpp tensorboard.cpp
               PUBLIC traind_base traind_messages PRIVATE nlohmann_json::nlohmann_json)

# The generated code's descriptors have no comments, and the JSON Schemas need them.
set(descriptors ${CMAKE_CURRENT_BINARY_DIR}/api_descriptors)
add_custom_command(
  OUTPUT ${descriptors}.base64
  COMMAND ${PROTOC} -I. --include_imports --include_source_info -o ${descriptors}.pb traind/v1/job_service.proto
  COMMAND base64 -w0 ${descriptors}.pb > ${descriptors}.base64
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

traind_library(schema SOURCES schema.cpp PUBLIC traind_proto nlohmann_json::nlohmann_json)
traind_embed(traind_schema ${descriptors}.base64)
target_compile_options(traind_schema PRIVATE -O1)
