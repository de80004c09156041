option(TRAIND_FUZZ "Build the parsers' libFuzzer targets, with Clang; scripts/fuzz runs them" OFF)
if(NOT TRAIND_FUZZ)
  # Never built: it gives clang-tidy their compile commands.
  file(GLOB fuzzers CONFIGURE_DEPENDS *_fuzzer.cpp)
  add_library(fuzzers_to_tidy OBJECT EXCLUDE_FROM_ALL ${fuzzers})
  target_link_libraries(fuzzers_to_tidy PRIVATE traind_proto)
  return()
endif()

find_package(ZLIB REQUIRED)
pkg_check_modules(IMAGES REQUIRED IMPORTED_TARGET libexif libhwy)

# Only the messages that the parsers fill, without the services.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
set(protos traind/v1/job_spec traind/v1/job traind/internal/manifest)
list(TRANSFORM protos REPLACE ".+" "${generated}/\\0.pb.cc" OUTPUT_VARIABLE messages)
list(TRANSFORM protos REPLACE ".+" "${PROJECT_SOURCE_DIR}/proto/\\0.proto")
add_custom_command(OUTPUT ${messages} DEPENDS ${protos}
                   COMMAND ${PROTOC} -I${PROJECT_SOURCE_DIR}/proto --cpp_out=${generated} ${protos})
traind_library(fuzz_messages SOURCES ${messages} PUBLIC PkgConfig::PROTOBUF)
target_include_directories(traind_fuzz_messages SYSTEM PUBLIC ${generated})
target_compile_options(traind_fuzz_messages PRIVATE -O0 -w)

set(checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_compile_options(-O1 -g1 -w -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer-no-link ${checks})
add_link_options(-fsanitize=fuzzer ${checks})

set(common base/file.cpp base/scratch_folder.cpp base/text.cpp engine/tensor/type.cpp)
list(TRANSFORM common PREPEND ${PROJECT_SOURCE_DIR}/)
traind_library(fuzz_common SOURCES ${common} PUBLIC fmt::fmt)

# traind_fuzzer(NAME SOURCES ... LIBRARIES ...) defines NAME_fuzzer from NAME_fuzzer.cpp and these sources of the project.
function(traind_fuzzer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  list(TRANSFORM ARG_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp ${ARG_SOURCES})
  target_link_libraries(${name}_fuzzer PRIVATE traind_fuzz_common ${ARG_LIBRARIES})
endfunction()

traind_fuzzer(safetensors SOURCES engine/checkpoint/safetensors.cpp LIBRARIES PkgConfig::XXHASH)
traind_fuzzer(npy SOURCES engine/data/npy_array.cpp)
traind_fuzzer(idx
  SOURCES engine/data/augment.cpp engine/data/dataset.cpp engine/data/fingerprints.cpp engine/data/idx.cpp
          engine/data/rand_augment.cpp engine/data/renderer.cpp engine/data/resample.cpp engine/data/roots.cpp
          engine/data/transform.cpp
  LIBRARIES ZLIB::ZLIB PkgConfig::IMAGES PkgConfig::XXHASH)
target_compile_definitions(idx_fuzzer PRIVATE HWY_COMPILE_ONLY_STATIC)
traind_fuzzer(manifest SOURCES proto/json.cpp server/store/manifest.cpp LIBRARIES traind_fuzz_messages PkgConfig::XXHASH)
traind_fuzzer(job_file SOURCES proto/job_file.cpp proto/json.cpp LIBRARIES traind_fuzz_messages)
