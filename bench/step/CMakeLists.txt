add_executable(step_bench profile.cpp step.cpp)
target_link_libraries(step_bench PRIVATE traind_cpu traind_training CLI11::CLI11)
set_target_properties(step_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
