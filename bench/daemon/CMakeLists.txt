add_executable(daemon_bench load.cpp)
target_link_libraries(daemon_bench PRIVATE traind_client traind_launcher traind_store)
target_compile_definitions(daemon_bench PRIVATE DAEMON="$<TARGET_FILE:traind>"
                                                SCRIPTED_WORKER="$<TARGET_FILE:scripted_worker>")
target_compile_options(daemon_bench PRIVATE -O1)
add_dependencies(daemon_bench traind scripted_worker)
set_target_properties(daemon_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
