# If two headers define one name differently, and no source includes both, the compiler sees nothing and the linker keeps
# either. So for each program, one generated source includes all the headers of the folders that it is built from.
# scripts/check_private_types.py covers the types that sources define.
function(check_definitions program)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0/*.h")
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${ARGN})
  # Highway includes the first kind once for each instruction set. The others need a GPU vendor's SDK.
  list(FILTER headers EXCLUDE REGEX "-inl\\.h$|/(cuda|hip|vendor)/")
  list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN headers "" includes)
  file(CONFIGURE OUTPUT ${program}.cpp CONTENT "${includes}")
  add_library(${program}_definitions OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${program}.cpp)
  target_link_libraries(${program}_definitions PRIVATE traind_messages)
  target_compile_definitions(${program}_definitions PRIVATE ONNX_NAMESPACE=onnx ONNX_ML=1 TRAIND_VERSION="")
  target_compile_options(${program}_definitions PRIVATE -O0)
endfunction()

check_definitions(traind base proto server)
check_definitions(traind-worker base proto engine worker)
check_definitions(trainctl base proto client)
