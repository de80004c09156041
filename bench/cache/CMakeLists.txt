add_executable(cache_bench cache.cpp)
target_link_libraries(cache_bench PRIVATE traind_data)
set_target_properties(cache_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
