# Each NAME_fuzzer.cpp makes two programs in tests/bin.
#   NAME_smoke   runs seeded mutations, for tests/e2e/test_fuzzers.py. It is built as any test is.
#   NAME_fuzzer  runs libFuzzer, for scripts/fuzz. Clang builds it, with its own copy of the parser's sources under ASan
#                and UBSan. All else comes from the ordinary libraries, which keeps its build short.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

add_library(smoke_main OBJECT smoke.cpp)
target_link_libraries(smoke_main PRIVATE traind_base)
target_compile_options(smoke_main PRIVATE -O0)

# CMake knows one compiler, so this launcher puts Clang in its place.
set(clang sh -c "shift && exec clang++-22 \"$@\"" sh)
set(checks -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize-recover=all)

# traind_fuzzer(NAME LIBRARY SOURCE...): the sources are the parser's, and LIBRARY holds it.
function(traind_fuzzer name library)
  add_executable(${name}_smoke ${name}_fuzzer.cpp)
  target_link_libraries(${name}_smoke PRIVATE smoke_main ${library})
  target_compile_options(${name}_smoke PRIVATE -O0)

  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}_fuzzer.cpp ${ARGN})
  target_link_libraries(${name}_fuzzer PRIVATE ${library})
  target_include_directories(${name}_fuzzer PRIVATE $<TARGET_PROPERTY:${library},INCLUDE_DIRECTORIES>)
  target_compile_definitions(${name}_fuzzer PRIVATE _GLIBCXX_ASSERTIONS $<TARGET_PROPERTY:${library},COMPILE_DEFINITIONS>)
  target_compile_options(${name}_fuzzer PRIVATE -O1 -g1 -w ${checks})
  target_link_options(${name}_fuzzer PRIVATE ${checks})
  set_target_properties(${name}_fuzzer PROPERTIES
    CXX_COMPILER_LAUNCHER "${clang}" CXX_LINKER_LAUNCHER "${clang}" EXPORT_COMPILE_COMMANDS OFF)
endfunction()

file(GLOB_RECURSE onnx CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/worker/onnx/*.cpp)
list(FILTER onnx EXCLUDE REGEX "checksums|weight_summary")

set(boxes annotations box_set layout photo_paths cleaning)
list(TRANSFORM boxes REPLACE ".+" "engine/data/boxes/\\0.cpp")

traind_fuzzer(archive traind_trainctl client/trainctl/upload/archive_contents.cpp
  client/trainctl/upload/archive_reader.cpp client/trainctl/upload/contents.cpp client/trainctl/upload/names.cpp)
traind_fuzzer(coco traind_data ${boxes} engine/data/boxes/coco.cpp engine/data/boxes/coco_folders.cpp
  engine/data/text_file.cpp)
# RapidJSON 1.1 adds to a null pointer to learn that its stack has no room yet.
target_compile_options(coco_fuzzer PRIVATE -fno-sanitize=pointer-overflow)
traind_fuzzer(dataset_json traind_data engine/data/volumes/dataset_json.cpp)
traind_fuzzer(hub_config traind_worker worker/artifacts/weights_file.cpp)
traind_fuzzer(idx traind_data engine/data/formats/idx.cpp)
traind_fuzzer(image traind_data engine/data/bmp_gif.cpp engine/data/image.cpp engine/data/jpeg.cpp engine/data/png.cpp
  engine/data/tiff.cpp engine/data/webp.cpp)
traind_fuzzer(job_file traind_proto proto/job_file.cpp)
traind_fuzzer(listing traind_data engine/data/buckets/checksum.cpp engine/data/buckets/folder_listing.cpp
  engine/data/buckets/replies.cpp)
traind_fuzzer(manifest traind_store server/store/manifest.cpp)
traind_fuzzer(multipart traind_http server/http/multipart.cpp)
traind_fuzzer(npy traind_data engine/data/npy_array.cpp engine/tensor/type.cpp)
traind_fuzzer(onnx traind_onnx ${onnx} engine/ops/view.cpp engine/ops/window.cpp engine/tensor/type.cpp)
traind_fuzzer(references traind_trainctl client/trainctl/upload/box_references.cpp
  client/trainctl/upload/photo_search.cpp client/trainctl/upload/references.cpp
  client/trainctl/upload/table_references.cpp)
traind_fuzzer(safetensors traind_checkpoint engine/checkpoint/safetensors.cpp engine/tensor/type.cpp)
traind_fuzzer(scan traind_data engine/data/volumes/byte_stream.cpp engine/data/volumes/meta_image.cpp
  engine/data/volumes/nifti.cpp engine/data/volumes/nrrd.cpp engine/data/volumes/orientation.cpp
  engine/data/volumes/scan_file.cpp engine/data/volumes/volume_file.cpp)
file(GLOB shards CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/engine/data/shards/*.cpp)
traind_fuzzer(shards traind_data ${shards} base/path_pattern.cpp)
target_compile_options(shards_fuzzer PRIVATE -fno-sanitize=pointer-overflow)
traind_fuzzer(table traind_data engine/data/cells.cpp engine/data/delimited_text.cpp engine/data/formats/table.cpp
  engine/data/label_names.cpp engine/data/photo_finder.cpp engine/data/photo_sheet.cpp engine/data/target_columns.cpp)
traind_fuzzer(upload_listing traind_listing base/upload_listing.cpp)
traind_fuzzer(validation_list traind_worker worker/config/validation_list.cpp)
traind_fuzzer(voc traind_data ${boxes} engine/data/boxes/pairing.cpp engine/data/boxes/voc.cpp)
traind_fuzzer(yolo traind_data ${boxes} engine/data/boxes/yolo.cpp engine/data/boxes/yolo_description.cpp)
