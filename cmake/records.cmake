# traind_records(TARGET KIND TYPE FOLDER NAME...) adds records such as tasks to a target. Each FOLDER/NAME.cpp defines
# `const TYPE& NAME_KIND()`, and KIND.h beside the caller declares `all_KINDs()`, whose body this generates.
#
# Programs that link no engine can include "records/KIND_names.h", which defines records::KIND_names.
function(traind_records target kind type folder)
  foreach(name ${ARGN})
    target_sources(${target} PRIVATE ${folder}/${name}.cpp)
    string(APPEND declarations "const ${type}& ${name}_${kind}();\n")
    string(APPEND addresses "&${name}_${kind}(), ")
    string(APPEND names "\"${name}\", ")
  endforeach()
  set(generated ${PROJECT_BINARY_DIR}/generated/records)
  cmake_path(RELATIVE_PATH CMAKE_CURRENT_SOURCE_DIR BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE here)
  file(CONFIGURE OUTPUT ${generated}/${kind}s.cpp CONTENT [[
#include "${here}/${kind}.h"

namespace traind {

${declarations}
std::span<const ${type}* const> all_${kind}s() {
  static const ${type}* const all[]{${addresses}};
  return all;
}

}
]])
  file(CONFIGURE OUTPUT ${generated}/${kind}_names.h CONTENT [[
#pragma once

namespace traind::records {
inline constexpr const char* ${kind}_names[]{${names}};
}
]])
  target_sources(${target} PRIVATE ${generated}/${kind}s.cpp)
endfunction()
