# traind_embed(TARGET FILE...) lets the target's sources `#include "embedded/NAME.h"` for each FILE named NAME.*. The
# header defines the std::string_view traind::embedded::NAME, which holds the file's text.
if(CMAKE_SCRIPT_MODE_FILE)
  file(READ ${FILE} text)
  file(WRITE ${HEADER} "#pragma once\n\n#include <string_view>\n\nnamespace traind::embedded {\n"
    "// NOLINTNEXTLINE(readability-identifier-naming)\n"
    "inline constexpr std::string_view ${NAME} = R\"embedded(${text})embedded\";\n}\n")
  return()
endif()

function(traind_embed target)
  set(root ${CMAKE_CURRENT_BINARY_DIR}/${target}_generated)
  foreach(file ${ARGN})
    cmake_path(ABSOLUTE_PATH file NORMALIZE)
    cmake_path(GET file STEM name)
    set(header ${root}/embedded/${name}.h)
    add_custom_command(OUTPUT ${header}
      COMMAND ${CMAKE_COMMAND} -DFILE=${file} -DNAME=${name} -DHEADER=${header} -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      DEPENDS ${file} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      VERBATIM)
    target_sources(${target} PRIVATE ${header})
  endforeach()
  target_include_directories(${target} PRIVATE ${root})
endfunction()
