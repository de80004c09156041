set(TRAIND_SANITIZE "" CACHE STRING "What to give -fsanitize=, such as address,undefined; see scripts/sanitize")

# Runs once all targets exist, so that its optimisation level comes after their own. Only the engine is optimised:
# that keeps both the build and the tests short.
function(traind_sanitize folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  # Generated messages must agree with the system's protobuf, which is not instrumented. The injector is preloaded into
  # shells too.
  list(REMOVE_ITEM targets traind_messages fault_injector)
  string(FIND ${folder} ${PROJECT_SOURCE_DIR}/engine position)
  foreach(target ${targets})
    get_target_property(type ${target} TYPE)
    if(type MATCHES "UTILITY|INTERFACE_LIBRARY")
      continue()
    endif()
    target_compile_options(${target} PRIVATE -fsanitize=${TRAIND_SANITIZE} -fno-sanitize-recover=all -g1 -w
                                             -O$<EQUAL:${position},0>)
    # With this macro, protobuf's headers lay maps out otherwise than its library does.
    target_compile_options(${target} PRIVATE -U__SANITIZE_THREAD__)
    target_link_options(${target} PRIVATE -fsanitize=${TRAIND_SANITIZE})
  endforeach()
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child ${children})
    traind_sanitize(${child})
  endforeach()
endfunction()

if(TRAIND_SANITIZE)
  cmake_language(DEFER CALL traind_sanitize ${PROJECT_SOURCE_DIR})
endif()
