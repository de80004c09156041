# A GPU module holds no copy of the engine: ops are told apart by their addresses, so each must exist once in a process.
# Instead, a program that links traind_gpu_platform holds all of these libraries and exports their symbols.
set(exported_libraries traind_base traind_tensor traind_graph traind_ops traind_passes)

traind_library(gpu_platform
  SOURCES backends/gpu/known_devices.cpp backends/gpu/platform.cpp
  PUBLIC traind_runtime
  PRIVATE ${CMAKE_DL_LIBS})
list(TRANSFORM exported_libraries REPLACE ".+" "$<TARGET_FILE:\\0>")
list(JOIN exported_libraries "," exported_libraries)
target_link_options(traind_gpu_platform INTERFACE
  "LINKER:--export-dynamic,--whole-archive,${exported_libraries},--no-whole-archive")

add_custom_target(gpu_modules)  # Those whose SDK was found.

# traind_gpu_module(NAME [FOR_TESTS] SOURCES ... [LIBRARIES ...]) defines the target traind_NAME, which makes
# lib/libtraind-NAME.so. With FOR_TESTS it goes to tests/lib, where test programs look by default.
function(traind_gpu_module name)
  cmake_parse_arguments(ARG "FOR_TESTS" "" "SOURCES;LIBRARIES" ${ARGN})
  add_library(traind_${name} MODULE ${ARG_SOURCES})
  target_link_libraries(traind_${name} PRIVATE fmt::fmt ${ARG_LIBRARIES})
  if(ARG_FOR_TESTS)
    set(folder ${PROJECT_BINARY_DIR}/tests/lib)
  else()
    set(folder ${PROJECT_BINARY_DIR}/lib)
    add_dependencies(gpu_modules traind_${name})
    # Once installed, it still finds an SDK that lies outside the checkout.
    # A RUNPATH, unlike an RPATH, gives way to LD_LIBRARY_PATH.
    set_target_properties(traind_${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
    target_link_options(traind_${name} PRIVATE LINKER:--enable-new-dtags)
    install(TARGETS traind_${name} DESTINATION lib)
  endif()
  set_target_properties(traind_${name} PROPERTIES OUTPUT_NAME traind-${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()
