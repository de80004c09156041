set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()
find_program(MOLD mold)
if(MOLD)
  add_link_options(-fuse-ld=mold)
endif()

# Designated initialisers leave fields out on purpose. GCC 12 reports false overlaps in std::string (GCC bug 105329).
add_compile_options(-Wall -Wextra -Werror -Wno-missing-field-initializers -Wno-restrict)
include_directories(${PROJECT_SOURCE_DIR})
include(${CMAKE_CURRENT_LIST_DIR}/sanitize.cmake)

# traind_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) defines traind_NAME.
function(traind_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(traind_${name} STATIC ${ARG_SOURCES})
  target_link_libraries(traind_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
