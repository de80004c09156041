traind_gpu_module(probe FOR_TESTS SOURCES probe_module.cpp)

# A module that needs a library which the loader cannot find.
file(CONFIGURE OUTPUT empty.c CONTENT "")
add_library(out_of_reach SHARED empty.c)
traind_gpu_module(stranded FOR_TESTS SOURCES empty.c LIBRARIES -Wl,--no-as-needed out_of_reach)
set_target_properties(traind_stranded PROPERTIES SKIP_BUILD_RPATH ON)

traind_test(modules SOURCES modules_test.cpp LIBRARIES traind_gpu_platform)
add_dependencies(modules_test traind_probe traind_stranded)
