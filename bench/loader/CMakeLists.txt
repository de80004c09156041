add_executable(loader_bench loader.cpp)
target_link_libraries(loader_bench PRIVATE traind_data)
set_target_properties(loader_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
