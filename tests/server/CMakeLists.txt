find_package(SQLite3 REQUIRED)
find_package(SQLiteCpp REQUIRED)

add_executable(scripted_worker scripted_worker.cpp)
target_link_libraries(scripted_worker PRIVATE traind_store)
target_compile_options(scripted_worker PRIVATE -O0)
set_target_properties(scripted_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

traind_test(server SOURCES daemon_test.cpp devices_test.cpp gpu_faults_test.cpp http_test.cpp lifecycle_test.cpp
                           preemption_test.cpp queue_test.cpp report_test.cpp store_test.cpp
                           victims_test.cpp watchdog_test.cpp
            LIBRARIES traind_daemon SQLiteCpp)
target_compile_definitions(server_test PRIVATE SCRIPTED_WORKER="$<TARGET_FILE:scripted_worker>")
add_dependencies(server_test scripted_worker)

# A target in every build, with the compiler's own headers named, so that clang-tidy can read it.
add_library(tsan_locks OBJECT EXCLUDE_FROM_ALL tsan_locks.cpp)
target_compile_options(tsan_locks PRIVATE "-idirafter$<JOIN:${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES},;-idirafter>")
if(TRAIND_SANITIZE STREQUAL thread)
  target_link_libraries(server_test PRIVATE tsan_locks)
  target_link_libraries(scripted_worker PRIVATE tsan_locks)
endif()

add_library(fault_injector MODULE fault_injector.cpp)
add_library(other_host MODULE other_host.cpp)
set_target_properties(fault_injector other_host PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
