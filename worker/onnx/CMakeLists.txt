find_package(Protobuf REQUIRED)
find_library(ONNX_PROTO_LIBRARY onnx_proto REQUIRED)

traind_library(onnx
  SOURCES checksums.cpp dynamo_metadata.cpp emitter.cpp ending.cpp graph_model.cpp importer.cpp infer_notes.cpp
          model_file.cpp notes.cpp read_module.cpp read_operations.cpp restore_module.cpp tensor.cpp user_graph.cpp
          weight_summary.cpp
          operators/activations.cpp operators/arithmetic.cpp operators/attention.cpp operators/attention_mask.cpp operators/chance.cpp
          operators/einsum.cpp operators/gathers.cpp operators/idioms.cpp operators/indexing.cpp operators/losses.cpp operators/norms.cpp
          operators/operators.cpp operators/products.cpp operators/ranking.cpp operators/reductions.cpp
          operators/resize.cpp operators/shapes.cpp operators/windows.cpp
  PUBLIC traind_checkpoint traind_data traind_models protobuf::libprotobuf ${ONNX_PROTO_LIBRARY}
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::XXHASH)
target_sources(traind_onnx PRIVATE export/graph_builder.cpp export/model_writer.cpp export/translation.cpp)
target_compile_definitions(traind_onnx PUBLIC ONNX_NAMESPACE=onnx ONNX_ML=1)
# Importing takes milliseconds either way, and this builds faster.
target_compile_options(traind_onnx PRIVATE -O1)
