add_executable(queue_bench queue.cpp)
target_link_libraries(queue_bench PRIVATE traind_scheduler)
set_target_properties(queue_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
